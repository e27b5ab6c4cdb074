"""Records a mixture's routing on texts, and replays it a token at a time through the expert cache and two rivals."""

import argparse
import heapq
from collections import OrderedDict
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import allocate_arena
from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.cpu.core import as_array
from ntx_gds.backend.cpu.moe import CpuMoeOps
from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.ops.moe import ExpertWeights, Router, Routing
from ntx_gds.backend.tensor import Tensor
from ntx_gds.config import Settings
from ntx_gds.io.reader import HostReader
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runtime import Runtime
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.experts.device_fetch import cache_state_layout
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import place_experts
from ntx_gds.weights.traffic import Traffic


def record(runner: ModelRunner, tokens: list[int]) -> Array:
    """The picks[token, layer, rank] of one sequence, on the CPU backend."""
    layers, route = list[Array](), CpuMoeOps.route

    def spy(ops: CpuMoeOps, x: Tensor, router: Router, out: Routing) -> None:
        route(ops, x, router, out)
        layers.append(as_array(out.topk_ids).copy())

    batch, sequence = Batch(), CachedSequence()
    batch.append(runner.pages, sequence, tokens)
    with patch.object(CpuMoeOps, "route", spy):
        runner.forward(batch)
    runner.pages.truncate(sequence, 0)
    return (
        np.concatenate(layers)
        .reshape(len(runner.model.expert_layers), len(tokens), -1)
        .swapaxes(0, 1)
    )


def ours(model: Decoder, picks: Array, slots: int) -> float:
    """The real cache, from cold counts, with one byte standing in for each expert."""
    experts, files, traffic, quiet = (
        model.expert_layers[0].experts,
        model.file.shards,
        Traffic(),
        Reporter(),
    )
    tensor = replace(model.file.tensors["token_embd.weight"], shape=(experts, 1), nbytes=experts)
    stacks = [ExpertStack("", dict.fromkeys("gud", tensor), files) for _ in model.expert_layers]
    placement = place_experts(stacks, slots * stacks[0].slot_bytes, 1 << 40, lambda nbytes: nbytes)
    with (
        CpuBackend(quiet) as backend,
        closing(backend.open_reader(files, "buffered")) as reader,
        closing(HostReader(files, "buffered", quiet)) as host_reader,
    ):
        buffers = allocate_arena(
            backend, {**cache_state_layout(stacks), "picks": ((1, picks.shape[2]), Type.I32)}
        )
        cache = ExpertCache(
            backend,
            backend.make_ops(model.dims, 1),
            stacks,
            picks.shape[2],
            placement,
            buffers,
            traffic,
        )
        cache.load(None, reader, host_reader, lambda nbytes: None, quiet)
        gate, up, down = map(Linear, stacks[0].matrices())
        for token in picks:
            cache.start_pass(1, len(stacks))
            for stack, chosen in zip(stacks, token, strict=True):
                as_array(buffers["picks"])[:] = chosen
                list(
                    cache.use(
                        stack,
                        ExpertWeights(gate, up, down, cache.expert_table(stack)),
                        buffers["picks"],
                        lambda: None,
                        None,
                    )
                )
        traffic.settle()
    return traffic.expert_uses["vram"] / picks.size


def least_recently_used(uses: list[int], slots: int) -> float:
    held, hits = OrderedDict[int, None](), 0
    for expert in uses:
        hits += expert in held
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > slots:
            held.popitem(last=False)
    return hits / len(uses)


def optimum(uses: list[int], slots: int) -> float:
    """Evicts the expert whose next use is farthest off."""
    next_use, upcoming = [0] * len(uses), dict[int, int]()
    for at, expert in reversed(list(enumerate(uses))):
        next_use[at], upcoming[expert] = upcoming.get(expert, len(uses) + at), at
    held, farthest, hits = set[int](), list[tuple[int, int]](), 0
    for expert, again in zip(uses, next_use, strict=True):
        hits += expert in held
        if expert not in held and len(held) == slots:
            held.remove(
                heapq.heappop(farthest)[1]
            )  # stale entries are in the past, so never the farthest
        held.add(expert)
        heapq.heappush(farthest, (-again, expert))
    return hits / len(uses)


def hit_rates(model: Decoder, picks: Array, share: float) -> tuple[float, float, float]:
    """Of LRU, our cache and the optimum, with room for that share of the experts."""
    layers, experts = len(model.expert_layers), model.expert_layers[0].experts
    uses = (np.sort(picks) + experts * np.arange(layers)[:, None]).ravel().tolist()
    slots = round(share * layers * experts)
    return least_recently_used(uses, slots), ours(model, picks, slots), optimum(uses, slots)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.hit_rates", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path, help="replayed one after another")
    parser.add_argument("--tokens", type=int, default=400, help="from the start of each text")
    options = parser.parse_args()
    runtime = Runtime(
        Settings(model=options.model, context=options.tokens, backend="cpu"), Reporter()
    )
    if not runtime.model.expert_layers:
        parser.error("the model has no experts")
    with runtime.runner() as (runner, _):
        texts = (
            runtime.tokenizer.encode(path.read_text())[: options.tokens] for path in options.texts
        )
        picks = np.concatenate([record(runner, tokens) for tokens in texts])
    print(f"{len(picks)} tokens\ncached   LRU  ours  optimum")
    for parts in (8, 4, 2):
        print(
            f"   1/{parts} "
            + " ".join(f"{rate:.3f}" for rate in hit_rates(runtime.model, picks, 1 / parts))
        )


if __name__ == "__main__":
    main()
