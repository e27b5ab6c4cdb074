"""Keeps a record of every benchmark run, in memory and in a log of JSON lines."""

import json
from pathlib import Path
from typing import Any

# A record is one line of the log. That of a run has the keys "scenario" and "run".
Record = dict[str, Any]


def say(line: str) -> None:
    """Prints a line at once, even into a pipe."""
    print(line, flush=True)


class RunLog:
    """Holds each run's latest record, starting with those that the log already has."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._records: dict[tuple[str, str], Record] = {}
        if path and path.exists():
            for line in path.read_text().splitlines():
                record = json.loads(line)
                if "run" in record:  # The other lines are summaries.
                    self._records[record["scenario"], record["run"]] = record | {"earlier": True}

    def add(self, record: Record) -> None:
        """Logs a run's record, which replaces any earlier record of the same run."""
        self._records[record["scenario"], record["run"]] = record
        self._append(record)

    def note(self, summary: Record) -> None:
        """Logs a line that belongs to no run."""
        self._append(summary)

    def get(self, scenario: str, run: str) -> Record:
        """Returns a run's record, which is empty if the run has not been made."""
        return self._records.get((scenario, run), {})

    def runs(self, scenario: str) -> list[Record]:
        """Returns the records of all the scenario's runs."""
        return [record for record in self._records.values() if record["scenario"] == scenario]

    def _append(self, record: Record) -> None:
        if self._path:
            with self._path.open("a") as log:
                print(json.dumps(record), file=log)
