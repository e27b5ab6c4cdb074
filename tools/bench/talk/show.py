"""Prints each step as it ends, and then a scenario's figures and ratios."""

from collections.abc import Iterator

from ntx_gds.sizes import GIB
from tools.bench.run_log import Record, say
from tools.bench.talk.ceiling import Ceiling
from tools.bench.talk.conversation import Step
from tools.bench.talk.figures import Figure, Figures, best_peers, figures_of
from tools.bench.talk.peer_setting import is_peer

_LOG_TAIL_CHARS = 1500
_LABEL_WIDTH = 26
_MIN_COLUMN_WIDTH = 8

# A cache that works in whole pages prefills a few known tokens again.
_MAX_REPEATED_TOKENS = 32


def show_start(ready_s: float, log: str) -> None:
    """Prints the time that a server took to load, after what it logged meanwhile."""
    for line in log.splitlines():
        say(f"    | {line}")
    say(f"    ready after {ready_s:.1f} s")


def show_step(step: Step, ceiling: Ceiling) -> None:
    """Prints a turn, or a round of clients."""
    if "first_token_s" not in step:
        phrases = [f"{step['tok_s']:.4g} tok/s", f"{step['tokens']} tokens", *_details(step)]
        if "streamed_gb" in step:
            phrases += _weight_traffic(step, step["tokens"], ceiling)
        say(f"    {step['name']}: {', '.join(phrases)}")
        return

    phrases = [f"first token {step['first_token_s']:.3f} s", *_reuse(step), *_details(step)]
    if "streamed_gb" in step:
        phrases.append(f"{sum(step['streamed_gb'].values()):.1f} GB streamed")
    say(f"    {step['name']}: {', '.join(phrases)}")

    decode = step.get("decode")
    if decode:
        phrases = [f"{decode['tok_s']:.4g} tok/s", f"{decode['tokens']} tokens"]
        phrases += _details(decode)
        if decode.get("decoded_tokens"):
            phrases += _weight_traffic(decode, decode["decoded_tokens"], ceiling)
        say(f"    decode at {step['prompt_tokens']}: {', '.join(phrases)}")


def show_end(record: Record) -> None:
    """Prints what a side cost, and the end of its log if it failed."""
    phrases = [f"{record['seconds']:.0f} s in all", f"peak VRAM {record['vram'] / GIB:.2f} GiB"]
    if record["ram"]:
        phrases.append(f"peak RAM {record['ram'] / GIB:.1f} GiB")
    if record["expert_hit_rate"] is not None:
        phrases.append(f"VRAM hits {record['expert_hit_rate']:.1%} in passes of up to 8 tokens")
    say(f"    {', '.join(phrases)}")
    if record["failure"]:
        say(f"    FAILED: {record['failure']}\n{record['log'][-_LOG_TAIL_CHARS:]}")


def show_comparison(records: list[Record]) -> None:
    """Prints a column for each side. Beside another side's figure is how much faster we are."""
    if len(records) < 2:
        return
    figures = figures_of(records)
    our_sides = [side for side in figures if not is_peer(side)]
    reference = "ours" if "ours" in figures else next(iter(our_sides), None)
    labels = dict.fromkeys(label for side in figures.values() for label in side)

    columns = []
    for record in records:
        side = record["run"]
        column = [f"{side} (from the log)" if record.get("earlier") else side]
        for label in labels:
            ours = figures[reference].get(label) if reference and side != reference else None
            column.append(_cell(figures[side].get(label), ours))
        column.append(f"{record['vram'] / GIB:.2f}")
        width = max(_MIN_COLUMN_WIDTH, *map(len, column))
        columns.append([cell.rjust(width) for cell in column])

    row_labels = [f"(speed-up of {reference})" if reference else "", *labels, "peak VRAM, GiB"]
    for label, *cells in zip(row_labels, *columns, strict=True):
        say(f"  = {label:<{_LABEL_WIDTH}}{'  '.join(cells)}")
    if sum(map(is_peer, figures)) > 1:
        _show_best_peers(figures)
    if "cold" in figures and "ours" in figures:
        _show_cold_cost(figures["cold"], figures["ours"])


def _show_best_peers(figures: Figures) -> None:
    """Names llama-server's best side for each row, with how much faster we are."""
    say("  = llama-server's best")
    for label, side in best_peers(figures).items():
        ours = figures.get("ours", {}).get(label)
        say(f"  = {label:<{_LABEL_WIDTH}}{_cell(figures[side][label], ours)} by {side}")


def _cell(figure: Figure | None, ours: Figure | None) -> str:
    if figure is None:
        return "-"
    if ours is None:
        return f"{figure.value:.4g}"
    return f"{figure.value:.4g} ({ours.speedup_over(figure):.2f}x)"


def _show_cold_cost(cold: dict[str, Figure], warm: dict[str, Figure]) -> None:
    phrases = []
    for label, figure in cold.items():
        if figure.is_time and label in warm:
            extra_s = figure.value - warm[label].value
            phrases.append(f"{label.removesuffix(', s')}: {extra_s:+.2f} s")
    say(f"  = An empty kernel cache adds to {'; '.join(phrases)}")


def _reuse(step: Step) -> Iterator[str]:
    cached_tokens = step["cached_tokens"]
    if cached_tokens is None:
        yield "answer abandoned"
        return
    yield f"{cached_tokens} of {step['prompt_tokens']} tokens cached"
    if cached_tokens < step["known_tokens"] - _MAX_REPEATED_TOKENS:
        yield "PREFIX NOT REUSED"


def _details(step: Step) -> Iterator[str]:
    if "passes" in step:
        yield f"passes {step['passes']}"
    if step.get("expert_hit_rate") is not None:
        yield f"VRAM hits {step['expert_hit_rate']:.1%}"
    if step["compiled"]:
        yield f"COMPILED {step['compiled']} kernels"
    if "stalled_tok_s" in step:
        yield f"timed again since it COMPILED at {step['stalled_tok_s']:.4g} tok/s"


def _weight_traffic(step: Step, num_tokens: int, ceiling: Ceiling) -> Iterator[str]:
    """Yields phrases on the weights that were streamed, and on those that the cores took.

    Weights from disk cross PCIe too.
    """
    seconds = num_tokens / step["tok_s"]
    streamed_gb = sum(step["streamed_gb"].values())
    yield f"{streamed_gb / num_tokens:.3f} GB a token"
    yield _rate_of(streamed_gb / seconds, "PCIe's", ceiling.link_gb_s)
    if step["streamed_gb"]["disk"]:
        yield f"{step['streamed_gb']['disk'] / seconds:.2f} GB/s from disk"

    cpu_gb = step["cpu_gb"]
    if cpu_gb:
        yield f"the cores {cpu_gb / num_tokens:.3f} GB a token"
        yield _rate_of(cpu_gb / seconds, "their", ceiling.cores_gb_s)
    if cpu_gb or ceiling.together_gb_s:
        total_gb_s = (streamed_gb + cpu_gb) / seconds
        yield f"together {_rate_of(total_gb_s, 'the ceiling of', ceiling.together_gb_s)}"


def _rate_of(gb_s: float, ceiling_name: str, ceiling_gb_s: float | None) -> str:
    if not ceiling_gb_s:
        return f"{gb_s:.1f} GB/s"
    return f"{gb_s:.1f} GB/s of {ceiling_name} {ceiling_gb_s:.1f} ({gb_s / ceiling_gb_s:.0%})"
