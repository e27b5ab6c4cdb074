"""The record of every run, in memory and in the log."""

import json
from pathlib import Path
from typing import Any

from tools.bench.scenarios.runs import Row
from tools.bench.scenarios.table import CHAIN

Record = dict[str, Any]


class Results:
    """Starts with what the log holds. A run that is made again replaces the earlier one."""

    def __init__(self, log: Path | None) -> None:
        self._log, self._records = log, dict[tuple[str, str], Record]()
        for line in log.read_text().splitlines() if log and log.exists() else ():
            if "run" in (record := json.loads(line)):
                self._records[record["scenario"], record["run"]] = record | {"earlier": True}

    def add(self, record: Record) -> None:
        self._records[record["scenario"], record["run"]] = record
        self._append(record)

    def get(self, scenario: str | None, run: str) -> Record:
        return self._records.get((scenario or "", run), {})

    def best(self, scenario: str, *, peer: bool) -> dict[str, tuple[Row, Record]]:
        """The quickest result for each piece of work, and the run that gave it."""
        runs = (
            r
            for (name, _), r in self._records.items()
            if (name, r["peer"], r["draft"]) == (scenario, peer, False)
        )
        found = [(row, record) for record in runs for row in record["rows"] if "tok_s" in row]
        return {pair[0]["work"]: pair for pair in sorted(found, key=lambda pair: pair[0]["tok_s"])}

    def their_cycle_s(self, scenario: str) -> float | None:
        drafts, chain = self.get(scenario, "their-draft").get("rows"), f"prefill {CHAIN + 1}"
        if drafts and (checks := self.best(scenario, peer=True).get(chain)):
            return float(CHAIN / drafts[0]["tok_s"] + (CHAIN + 1) / checks[0]["tok_s"])
        return None

    def conclude(self, scenario: str) -> None:
        """Logs the scenario as a whole."""
        whole: Record = {"scenario": scenario}
        for run, vram in (("plan", None), ("ours", "our_vram"), ("drafted", "drafted_vram")):
            if record := self.get(scenario, run):
                whole |= {run: record["report"] or record["rows"]} | (
                    {vram: record["vram"]} if vram else {}
                )
        if theirs := self.best(scenario, peer=True):
            whole["theirs"] = {work: row["tok_s"] for work, (row, _) in theirs.items()}
            whole["their_vram"] = max(record["vram"] for _, record in theirs.values())
        if cycle_s := self.their_cycle_s(scenario):
            whole["their_cycle_s"] = cycle_s
        self._append(whole)

    def _append(self, record: Record) -> None:
        if self._log:
            with self._log.open("a") as log:
                print(json.dumps(record), file=log)
