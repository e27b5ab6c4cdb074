"""Picks from the sides' records the figures that they are compared by, and the peer's best."""

from collections.abc import Iterator
from typing import NamedTuple

from tools.bench.run_log import Record
from tools.bench.talk.peer_setting import is_peer


class Figure(NamedTuple):
    """Holds one number that sides are compared by."""

    value: float
    is_time: bool

    def speedup_over(self, other: "Figure") -> float:
        return other.value / self.value if self.is_time else self.value / other.value


# The keys are a side's name, and then the label of a row.
Figures = dict[str, dict[str, Figure]]


def figures_of(records: list[Record]) -> Figures:
    return {record["run"]: dict(_labelled_figures(record)) for record in records}


def best_peers(figures: Figures) -> dict[str, str]:
    """Returns the fastest of llama-server's sides for each row that any of them has."""
    best: dict[str, str] = {}
    for side in filter(is_peer, figures):
        for label, figure in figures[side].items():
            if label not in best or figure.speedup_over(figures[best[label]][label]) > 1:
                best[label] = side
    return best


def trial_winners(records: list[Record]) -> list[str]:
    """Returns llama-server's sides that have the best rate in some row."""
    figures = figures_of(records)
    best = best_peers(figures)
    winners = [side for label, side in best.items() if not figures[side][label].is_time]
    return list(dict.fromkeys(winners))


def _labelled_figures(record: Record) -> Iterator[tuple[str, Figure]]:
    if record["ready_s"]:
        yield "ready, s", Figure(record["ready_s"], is_time=True)
    if record.get("start_s"):
        yield "start to first token, s", Figure(record["start_s"], is_time=True)
    shortened = record.get("shortened")
    for step in record["steps"]:
        if "first_token_s" in step:
            yield f"first token {step['name']}, s", Figure(step["first_token_s"], is_time=True)
        else:
            yield f"{step['name']}, tok/s", Figure(step["tok_s"], is_time=False)
        if "decode" in step:
            context = shortened["in_place_of"] if shortened else step["prompt_tokens"]
            label = f"decode at {context}, tok/s"
            yield label, Figure(step["decode"]["tok_s"], is_time=False)
