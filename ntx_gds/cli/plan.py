"""`ntx-gds plan`"""

from dataclasses import asdict

from rich.table import Column, Table

from ntx_gds.cli import options
from ntx_gds.cli.output import TerminalReporter, console, print_json, printable
from ntx_gds.config import Settings
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.forecast import Forecast, forecast
from ntx_gds.planner.plan import Plan
from ntx_gds.runtime import Runtime
from ntx_gds.sizes import format_size


def command(
    model: options.Model = options.DEFAULT_MODEL,
    context: options.Context = 4096,
    vram: options.Vram = None,
    ram: options.Ram = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
    io: options.Io = "auto",
    mirror: options.Mirror = None,
    kv_type: options.KVType = "f16",
    draft: options.Draft = "auto",
    tree_nodes: options.TreeNodes = None,
    skip_layers: options.SkipLayers = None,
    as_json: options.Json = False,
) -> None:
    """Show what would go where, and the speed to expect, without loading the model."""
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
        separate = (
            runtime.speculative.drafter
            if isinstance(runtime.speculative.drafter, Decoder)
            else None
        )
        expected = forecast(runtime.model, separate, chosen, plan, io_choice)
    if not as_json:
        _show(runtime.model, chosen.description, plan, expected)
        return
    print_json(
        {
            "backend": chosen.name,
            "vram_budget_bytes": plan.vram_budget,
            "ram_budget_bytes": plan.ram_budget,
            "vram_bytes": plan.vram_bytes,
            "kv_bytes": plan.kv_bytes,
            "state_bytes": plan.state_bytes,
            "draft_bytes": plan.draft_bytes + plan.placement.copy_bytes,
            "weight_bytes": plan.weight_bytes,
            **asdict(expected),
        }
    )


def _show(model: Decoder, device: str, plan: Plan, expected: Forecast) -> None:
    placement, out = plan.placement, console()
    held, embedding = placement.bytes_in, model.embedding.nbytes
    slots = placement.slots * len(placement.slot_bytes)
    out.print(
        printable(
            f"{model.file.path.name}: {model.architecture}, {model.layers} layers, on {device}"
        )
    )
    table = Table("Where", "What", Column("Size", justify="right"), box=None, pad_edge=False)
    for where, what, nbytes in (
        ("VRAM", "resident weights", held["vram"]),
        (
            "VRAM",
            f"{slots} slots for streamed weights",
            placement.slots * sum(placement.slot_bytes.values()),
        ),
        ("VRAM", "a cache of experts", plan.experts.bytes_in("vram")),
        ("VRAM", "4-bit copies, for drafting", placement.copy_bytes),
        ("VRAM", "the draft, with its cache and scratch", plan.draft_bytes),
        ("VRAM", f"KV cache for {plan.capacity.context} tokens", plan.kv_bytes),
        ("VRAM", "recurrent states", plan.state_bytes),
        ("VRAM", "scratch", plan.scratch_bytes),
        ("VRAM", "CUDA context and libraries", plan.overhead_bytes),
        ("RAM", "weights streamed every pass", held["ram"]),
        ("RAM", "a cache of experts", plan.experts.ram_bytes),
        ("RAM" if plan.embedding_in_ram else "disk", "embeddings, read by row", embedding),
        ("disk", "weights streamed every pass", held["disk"]),
        ("disk", "experts, read when picked", plan.experts.bytes_in("disk")),
    ):
        if nbytes:
            table.add_row(where, what, format_size(nbytes))
    out.print(table)
    out.print(
        f"Budgets: {format_size(plan.vram_budget)} of VRAM, {format_size(plan.ram_budget)} of RAM"
    )
    out.print(
        f"Links: disk {expected.disk_gb_s:.2f} GB/s ({expected.io_path}), PCIe {expected.pcie_gb_s:.1f} GB/s"
    )
    if expected.expert_hit_rate is not None:
        cached = plan.experts.share("vram")
        out.print(
            f"Experts: {cached:.0%} fit in VRAM, which is assumed to serve {expected.expert_hit_rate:.0%} of picks"
        )
    out.print(
        "A pass: "
        + ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in expected.pass_s.items())
    )
    out.print(
        f"Bottleneck: {expected.bottleneck}. Expected: {expected.decode_tok_s:.3g} tok/s (a projection)"
    )
    if expected.full_context_tok_s < 0.99 * expected.decode_tok_s:
        out.print(
            f"Unused KV cache holds weights, so a full context slows that to {expected.full_context_tok_s:.3g}"
        )
    drafted = expected.draft
    which = (
        "this draft"
        if plan.draft or placement.copy_bytes
        else "a small model of the same family as --draft"
    )
    if drafted.decode_tok_s > expected.decode_tok_s:
        gain = (
            f"{drafted.decode_tok_s:.3g} tok/s, {drafted.decode_tok_s / expected.decode_tok_s:.1f}x"
        )
    else:
        gain = "no gain from a full tree"
    out.print(
        f"With {which}: {gain} (a projection, at {drafted.tokens_per_pass:.1f} tokens a pass)"
    )
