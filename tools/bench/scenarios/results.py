"""Picks the figures to compare from the runs' records, whose keys `Suite._execute` lists."""

from typing import NamedTuple

from tools.bench.run_log import Record, RunLog
from tools.bench.scenarios.runs import Row
from tools.bench.scenarios.table import PEER_DRAFT_TOKENS

# A scenario's summary quotes these runs of ours. Some give their peak VRAM too, under these keys.
_SUMMARY_RUNS = ("plan", "ours", "drafted")
_SUMMARY_VRAM_KEYS = {"ours": "our_vram", "drafted": "drafted_vram"}


class Measurement(NamedTuple):
    """Pairs a result with the record of the run that gave it."""

    row: Row
    record: Record

    @property
    def tok_s(self) -> float:
        return float(self.row["tok_s"])


class Results(RunLog):
    """Adds to the log the queries that the scenarios' ratios need."""

    def rows(self, scenario: str, run: str) -> list[Row]:
        """Returns a run's results, of which there are none if the run has not been made."""
        return list(self.get(scenario, run).get("rows", []))

    def fastest(self, scenario: str, *, peer: bool) -> dict[str, Measurement]:
        """Returns one program's fastest result for each "work", among its runs without a draft."""
        measurements = []
        for record in self.runs(scenario):
            if record["peer"] != peer or record["draft"]:
                continue
            for row in record["rows"]:
                if "tok_s" in row:
                    measurements.append(Measurement(row, record))
        # Go from slow to fast, so that a faster result overwrites a slower one.
        measurements.sort(key=lambda measurement: measurement.tok_s)
        return {measurement.row["work"]: measurement for measurement in measurements}

    def peer_cycle_s(self, scenario: str) -> float | None:
        """Estimates the seconds in which llama.cpp drafts a chain of tokens and verifies it.

        Returns None unless both of those steps have been measured.
        """
        draft_rows = self.rows(scenario, "their-draft")
        if not draft_rows:
            return None
        verified_tokens = PEER_DRAFT_TOKENS + 1
        verification = self.fastest(scenario, peer=True).get(f"prefill {verified_tokens}")
        if verification is None:
            return None
        draft_s = PEER_DRAFT_TOKENS / draft_rows[0]["tok_s"]
        verify_s = verified_tokens / verification.tok_s
        return float(draft_s + verify_s)

    def log_summary(self, scenario: str) -> None:
        """Logs one line for the scenario as a whole."""
        summary: Record = {"scenario": scenario}
        for run in _SUMMARY_RUNS:
            record = self.get(scenario, run)
            if not record:
                continue
            summary[run] = record["report"] or record["rows"]
            if run in _SUMMARY_VRAM_KEYS:
                summary[_SUMMARY_VRAM_KEYS[run]] = record["vram"]

        theirs = self.fastest(scenario, peer=True)
        if theirs:
            summary["theirs"] = {work: best.row["tok_s"] for work, best in theirs.items()}
            summary["their_vram"] = max(best.record["vram"] for best in theirs.values())
        cycle_s = self.peer_cycle_s(scenario)
        if cycle_s:
            summary["their_cycle_s"] = cycle_s
        self.note(summary)
