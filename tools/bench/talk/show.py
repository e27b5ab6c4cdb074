"""Prints each step as it ends, and then a scenario's figures and ratios."""

from collections.abc import Iterator

from ntx_gds.sizes import GIB, MIB
from tools.bench.run_log import Record, say
from tools.bench.talk.ceiling import Ceiling
from tools.bench.talk.conversation import Step
from tools.bench.talk.disk_use import DiskUse
from tools.bench.talk.drive import DriveRate
from tools.bench.talk.figures import Figure, Figures, best_peers, figures_of
from tools.bench.talk.peer_setting import is_peer

_LOG_TAIL_CHARS = 1500
_LABEL_WIDTH = 30
_MIN_COLUMN_WIDTH = 8

# A cache that works in whole pages prefills a few known tokens again.
_MAX_REPEATED_TOKENS = 32


def show_drive(rates: list[DriveRate]) -> None:
    """Prints the drive's ceiling, and the rates that it is the best of."""
    settings = [f"{rate.gb_s:.2f} at {rate.depth} x {rate.read_bytes // MIB} MiB" for rate in rates]
    say(f"  The drive {max(rate.gb_s for rate in rates):.2f} GB/s: {', '.join(settings)}")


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
        _show_disk_use(step.get("disk"))
        return

    phrases = [f"first token {step['first_token_s']:.3f} s", *_reuse(step), *_details(step)]
    if "streamed_gb" in step:
        phrases.append(f"{sum(step['streamed_gb'].values()):.1f} GB streamed")
    say(f"    {step['name']}: {', '.join(phrases)}")
    _show_disk_use(step.get("disk"))

    decode = step.get("decode")
    if decode:
        phrases = [f"{decode['tok_s']:.4g} tok/s", f"{decode['tokens']} tokens"]
        phrases += _details(decode)
        if decode.get("decoded_tokens"):
            phrases += _weight_traffic(decode, decode["decoded_tokens"], ceiling)
        say(f"    decode at {step['prompt_tokens']}: {', '.join(phrases)}")
        _show_disk_use(decode.get("disk"))


def show_end(record: Record) -> None:
    """Prints what a side cost, and the end of its log if it failed."""
    if "start_s" in record:
        say(f"    {', '.join(_start(record))}")
    if "shortened" in record:
        say(f"    {_shortened(record)}")
    phrases = [f"{record['seconds']:.0f} s in all"]
    phrases += [f"{name} {cell} {unit}" for name, unit, cell in _memory(record)]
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
    notes = {record["run"]: dict(_notes(record)) for record in records}
    note_labels = dict.fromkeys(label for side in notes.values() for label in side)

    columns = []
    for record in records:
        side = record["run"]
        column = [f"{side} (from the log)" if record.get("earlier") else side]
        for label in labels:
            ours = figures[reference].get(label) if reference and side != reference else None
            column.append(_cell(figures[side].get(label), ours))
        column += [notes[side].get(label, "-") for label in note_labels]
        width = max(_MIN_COLUMN_WIDTH, *map(len, column))
        columns.append([cell.rjust(width) for cell in column])

    row_labels = [f"(speed-up of {reference})" if reference else "", *labels, *note_labels]
    for label, *cells in zip(row_labels, *columns, strict=True):
        say(f"  = {label:<{_LABEL_WIDTH}}{'  '.join(cells)}")
    for record in records:
        if "shortened" in record:
            say(f"  = {record['run']} is {_shortened(record)}")
    if sum(map(is_peer, figures)) > 1:
        _show_best_peers(figures)
    if "cold" in figures and "ours" in figures:
        _show_cold_cost(figures["cold"], figures["ours"])


def _notes(record: Record) -> Iterator[tuple[str, str]]:
    """Yields the label and the cell of each row that has no speed-up."""
    for step in record["steps"]:
        for name, part in ((step["name"], step), ("decode", step.get("decode", {}))):
            if part.get("compiled"):
                yield f"{name}: COMPILED kernels", str(part["compiled"])
            if "stalled_tok_s" in part:
                yield f"{name}: timed again after", f"{part['stalled_tok_s']:.4g}"
            disk = part.get("disk", {})
            if disk:
                yield f"{name}: GB from disk", f"{disk['gb']:.3g}"
            if disk.get("ceiling_share"):
                yield f"{name}: drive in a wait", f"{disk['ceiling_share']:.0%}"
            if disk.get("time_ratio"):
                yield f"{name}: time over ideal", f"{disk['time_ratio']:.2f}"
    for name, unit, cell in _memory(record):
        yield f"{name}, {unit}", cell


def _memory(record: Record) -> Iterator[tuple[str, str, str]]:
    """Yields the name, the unit and the text of each figure on memory."""
    limits = record.get("limits") or {}
    yield "peak VRAM", "GiB", _peak(record["vram"], limits.get("vram"))
    if record.get("ram"):
        yield "peak RAM", "GiB", _peak(record["ram"], limits.get("ram"))
    cached = record.get("page_cache", {})
    if cached.get("before") is not None:
        yield "page cache", "MiB", f"{cached['before'] / MIB:.1f} to {cached['after'] / MIB:.1f}"


def _peak(nbytes: int, limit: int | None) -> str:
    if limit is None:
        return f"{nbytes / GIB:.2f}"
    return f"{nbytes / GIB:.2f} {'OVER' if nbytes > limit else 'of'} {limit / GIB:.2f}"


def _start(record: Record) -> Iterator[str]:
    yield f"from the start to the first token {record['start_s']:.2f} s"
    if record["compiled"]:
        yield f"COMPILED or tuned {record['compiled']} kernels"
    if record["page_cache"]["before"] != 0:
        yield "THE FILE MAY HAVE BEEN IN RAM"


def _shortened(record: Record) -> str:
    shortened = record["shortened"]
    return (
        f"SHORTENED: its decode is at most the first {shortened['max_decode_s']:g} s of an answer "
        f"to {shortened['prompt_tokens']} tokens, not to {shortened['in_place_of']}"
    )


def _show_disk_use(disk: DiskUse | None) -> None:
    if not disk:
        return
    phrases = [f"{disk['gb']:.3g} GB from disk"]
    if "token_gb" in disk:
        phrases.append(f"{disk['token_gb']:.3g} GB a token")
    if disk["waiting_gb_s"]:
        phrases.append(f"{disk['waiting_gb_s']:.2f} GB/s while a read was outstanding")
    if disk["ceiling_share"]:
        phrases.append(f"{disk['ceiling_share']:.0%} of the drive's ceiling")
    if disk["time_ratio"] and "token_gb" in disk:
        in_ram = f"{disk['in_ram_token_s'] * 1000:.1f} ms in RAM"
        phrases.append(f"a token takes {disk['time_ratio']:.2f}x its {in_ram} plus its bytes' time")
    elif disk["time_ratio"]:
        at_ceiling = f"{disk['at_ceiling_s']:.3g} s at the ceiling"
        phrases.append(f"the first token takes {disk['time_ratio']:.2f}x their {at_ceiling}")
    say(f"      {', '.join(phrases)}")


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
