"""`ntx-gds bench`"""

import resource
from statistics import fmean
from typing import Annotated, Any

from rich.table import Table
from typer import Option

from ntx_gds.backend import links
from ntx_gds.backend.base import Backend
from ntx_gds.cli import options
from ntx_gds.cli.output import TerminalReporter, console, print_json, printable
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.evaluate.benchmark import Benchmark
from ntx_gds.evaluate.draft_cycle import cycle_context
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.plan import Plan
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.runtime import Runtime
from ntx_gds.sizes import format_size

_DISK_PROBE_S = 2.0


def command(
    model: options.Model = options.DEFAULT_MODEL,
    prompts: Annotated[
        str, Option("-p", "--prompt-tokens", help="Prompt lengths, such as 16,512; 0 for none.")
    ] = "512",
    answers: Annotated[str, Option("-n", "--max-tokens", help="Answer lengths, likewise.")] = "128",
    depth: Annotated[
        int, Option("-d", "--depth", min=0, help="Tokens already in the context.")
    ] = 0,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, help="Timed runs of each test.")
    ] = 3,
    seed: Annotated[int, Option(min=0, help="Of the random tokens.")] = 0,
    context: Annotated[
        int | None, Option("-c", "--context", help="Default: 4096, or what the tests need.")
    ] = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
    io: options.Io = "auto",
    mirror: options.Mirror = None,
    kv_type: options.KVType = "f16",
    draft: Annotated[
        str,
        Option(
            metavar="MODEL|self|mtp",
            help="Also time whole speculative cycles, with acceptance forced.",
        ),
    ] = "none",
    tree_nodes: options.TreeNodes = None,
    skip_layers: options.SkipLayers = None,
    as_json: options.Json = False,
) -> None:
    """Time prefill and decode on random tokens, beside the ceiling of each link."""
    tests = [("prefill", rows, 1) for rows in _lengths(prompts, "-p")]
    tests += [("decode", 1, passes) for passes in _lengths(answers, "-n")]
    if draft in ("auto", "lookup") or (draft != "none" and tree_nodes in (0, 1)):
        raise NtxError(
            "bench times a draft model's trees. Use --draft MODEL or self, with 2 or more --tree-nodes."
        )
    if not tests and draft == "none":
        raise NtxError(
            "-p and -n are both 0, so there is nothing to time. Give one of them a length."
        )
    cycle_tokens = 0 if draft == "none" else cycle_context(repetitions)
    needed = depth + max([cycle_tokens, *(rows * passes for _, rows, passes in tests)])
    if context is not None and context < needed:
        raise NtxError(
            f"The tests need a context of {needed}, but -c is {context}. Raise it, or leave it out."
        )
    context = context or max(4096, needed)
    settings = Settings(
        model=model,
        context=context,
        vram=vram,
        ram=ram,
        device=device,
        backend=backend,
        io=io,
        kv_type=kv_type,
        skip_layers=skip_layers,
        draft=draft,
        tree_nodes=tree_nodes,
        mirrors=mirror,
    )
    runtime = Runtime(settings, TerminalReporter())
    with runtime.planned() as (chosen, plan, io_choice):
        with runtime.reporter.progress("Measuring the links", None):
            ceilings = _ceilings(runtime.model, chosen, plan)
        with runtime.speculative.load(runtime.model, chosen, plan, io_choice, runtime.reporter) as (
            runner,
            model_draft,
        ):
            benchmark, results = Benchmark(runner, depth, seed), []
            for name, rows, passes in tests:
                with runtime.reporter.progress(f"Timing {name} of {rows * passes} tokens", None):
                    meter, logits_hash = benchmark.run(rows, passes, repetitions)
                figures = _figures(runner, meter, ceilings)
                results.append(
                    {"test": name, "tokens": rows * passes, **figures, "logits_hash": logits_hash}
                )
            if model_draft:
                with runtime.reporter.progress("Timing speculative cycles", None):
                    meter = benchmark.cycles(model_draft, repetitions)
                figures = _figures(runner, meter, ceilings)
                results.append(
                    {
                        "test": "cycle",
                        "tokens": meter.tokens // meter.passes,
                        **figures,
                        "logits_hash": "",
                    }
                )
            report = {
                "backend": chosen.name,
                "device": chosen.description,
                "io_path": runner.io_path,
                "ceiling_gb_s": ceilings,
                "load_s": runner.load_s,
                "load_gb_s": runner.loaded_bytes / runner.load_s / 1e9,
                "peak_vram_bytes": chosen.used_bytes(),
                "peak_rss_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
                "results": results,
            }
    (print_json if as_json else _show)(report)


def _lengths(text: str, option: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise NtxError(
            f"{option} {text!r} is not a list of lengths. Write it like 512 or 16,128,2048."
        )
    return [length for length in map(int, parts) if length]


def _ceilings(model: Decoder, backend: Backend, plan: Plan) -> dict[str, float]:
    disk = sum(copy.gb_s for copy in plan.mirrors) or links.disk_to_host_gb_s(
        model.file.shards, _DISK_PROBE_S
    )
    return {
        "vram": backend.memory_gb_s(plan.vram_budget),
        "pcie": links.ram_gb_s(backend),
        "disk": disk,
    }


def _figures(runner: ModelRunner, meter: PhaseStats, ceilings: dict[str, float]) -> dict[str, Any]:
    experts_bytes = meter.expert_uses.total() * fmean(
        [stack.expert_bytes for stack in runner.model.expert_layers] or [0]
    )
    weights_gb = (sum(runner.plan.placement.bytes_in.values()) * meter.passes + experts_bytes) / 1e9
    gb_s = {
        "vram": weights_gb / meter.seconds,
        "pcie": meter.gb_s("ram", "disk"),
        "disk": meter.gb_s("disk"),
    }
    return {
        "tok_s": meter.tok_s,
        "pass_s": meter.seconds / meter.passes,
        "bytes_per_pass": {
            tier: nbytes // meter.passes for tier, nbytes in meter.streamed_bytes.items()
        },
        "gb_s": gb_s,
        "share": {link: gb_s[link] / ceilings[link] for link in ceilings},
        "disk_wait_s": meter.disk_wait_s / meter.passes,
        **meter.hit_rates(),
    }


def _show(report: dict[str, Any]) -> None:
    out, ceilings = console(), report["ceiling_gb_s"]
    out.print(printable(f"{report['device']}, {report['io_path']} reads"))
    out.print(f"Loaded in {report['load_s']:.1f} s at {report['load_gb_s']:.2f} GB/s")
    out.print(
        f"Peaks: {format_size(report['peak_vram_bytes'])} of VRAM, {format_size(report['peak_rss_bytes'])} of RAM"
    )
    table = Table(
        "test", "tok/s", *(f"{link} GB/s" for link in ceilings), "logits", box=None, pad_edge=False
    )
    table.add_row("ceiling", "", *(f"{rate:.2f}" for rate in ceilings.values()))
    for row in report["results"]:
        rates = (
            f"{row['gb_s'][link]:.1f} {row['share'][link]:.0%}" if row["gb_s"][link] else "-"
            for link in ceilings
        )
        table.add_row(
            f"{row['test']} {row['tokens']}", f"{row['tok_s']:.2f}", *rates, row["logits_hash"]
        )
    out.print(table)
    for row in report["results"]:
        if (rate := row["expert_hit_rate"]) is not None:
            in_ram = (
                "" if rate == 1 else f", and {row['expert_ram_hit_rate']:.0%} of the rest in RAM"
            )
            out.print(
                f"{row['test']} {row['tokens']}: {rate:.0%} of the experts were in VRAM{in_ram}"
            )
    if (last := report["results"][-1])["test"] == "cycle":
        out.print(
            f"A cycle takes {last['pass_s'] * 1e3:.1f} ms. Its tok/s is a projection: acceptance was forced."
        )
