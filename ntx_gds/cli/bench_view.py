"""Prints the report of `ntx-gds bench` as a table, with notes beneath it."""

from typing import Any

from rich.table import Table

from ntx_gds.cli.output import console, format_threads, printable
from ntx_gds.sizes import format_size


def show_report(report: dict[str, Any]) -> None:
    """Prints a report, which is the object that --json would print."""
    stdout = console()
    stdout.print(printable(f"{report['device']}, {report['io_path']} reads"))
    stdout.print(f"Loaded in {report['load_s']:.1f} s at {report['load_gb_s']:.2f} GB/s")
    peak_vram = format_size(report["peak_vram_bytes"])
    peak_ram = format_size(report["peak_rss_bytes"])
    stdout.print(f"Peaks: {peak_vram} of VRAM, {peak_ram} of RAM")

    results = report["results"]
    stdout.print(_results_table(results, report["ceiling_gb_s"]))
    for result in results:
        if result["expert_hit_rate"] is not None:
            stdout.print(_expert_hits_line(result))
        if result["cpu_bytes"]:
            stdout.print(_cpu_line(result, report["cpu_threads"]))
    last = results[-1]
    if last["test"] == "cycle":
        stdout.print(
            f"A cycle takes {last['pass_s'] * 1e3:.1f} ms. "
            "Its tok/s is a projection: acceptance was forced."
        )


def _results_table(results: list[dict[str, Any]], ceilings: dict[str, float]) -> Table:
    link_headers = [f"{link} GB/s" for link in ceilings]
    table = Table("test", "tok/s", *link_headers, "logits", box=None, pad_edge=False)
    ceiling_cells = [f"{gb_s:.2f}" for gb_s in ceilings.values()]
    table.add_row("ceiling", "", *ceiling_cells)
    for result in results:
        link_cells = [_link_cell(result, link) for link in ceilings]
        table.add_row(_label(result), f"{result['tok_s']:.2f}", *link_cells, result["logits_hash"])
    return table


def _link_cell(result: dict[str, Any], link: str) -> str:
    """Gives the link's GB/s and its share of the ceiling, or a dash if nothing crossed it."""
    gb_s = result["gb_s"][link]
    if not gb_s:
        return "-"
    return f"{gb_s:.1f} {result['share'][link]:.0%}"


def _expert_hits_line(result: dict[str, Any]) -> str:
    hit_rate = result["expert_hit_rate"]
    line = f"{_label(result)}: {hit_rate:.0%} of the experts were in VRAM"
    if hit_rate != 1:
        line += f", and {result['expert_ram_hit_rate']:.0%} of the rest in RAM"
    return line


def _cpu_line(result: dict[str, Any], num_threads: int) -> str:
    nbytes = result["cpu_bytes"]
    gb_s = nbytes / result["pass_s"] / 1e9
    return (
        f"{_label(result)}: the CPU computed {format_size(nbytes)} a pass in RAM, "
        f"at {gb_s:.1f} GB/s on {format_threads(num_threads)}"
    )


def _label(result: dict[str, Any]) -> str:
    return f"{result['test']} {result['tokens']}"
