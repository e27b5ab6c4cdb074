"""`ExpertOps` as kernel launches. One row takes a matvec for each pick; more are grouped for the tensor cores."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.launch import moe as expert_shapes
from ntx_gds.backend.cuda.launch.core import ADD, GATE, Limits
from ntx_gds.backend.cuda.launch.moe import ASSIGN, FETCH, GROUP, LEASE, MAX_EXPERTS, MAX_USED
from ntx_gds.backend.cuda.ops.core import CudaOps, Space, check_sizes, product_space
from ntx_gds.backend.cuda.ops.gemm import address, pack_matrices
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims, Linear
from ntx_gds.backend.ops.moe import (
    HALF_LIFE,
    CacheState,
    ExpertTable,
    ExpertWeights,
    MoeDims,
    MoeOps,
    Router,
    Routing,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import MIB, ceil_div

_MAX_COLUMNS = 16384  # that a matvec holds in the least shared memory
_LARGEST_TILE = 64  # picks
_RESULT_BYTES = 64 * MIB  # more picks than fit go in turns
_FETCH_BLOCKS = 32
_SKEW = 3  # a tile has room for so many times an expert's even share of the picks


class CudaMoeOps(CudaOps, MoeOps):
    @staticmethod
    def needs(limits: Limits, dims: Dims, rows: int) -> Iterator[Space]:
        if not (own := dims.extra(MoeDims)):
            return
        check_sizes(
            ("width", dims.n_embd, 32, _MAX_COLUMNS),
            ("size of an expert", own.n_ff, 32, _MAX_COLUMNS),
            ("size of the shared expert", own.n_ff_shared, 32, 1 << 17),
            ("number of experts", own.n_expert, 1, MAX_EXPERTS),
            ("number of experts to a token", own.top_k, 1, MAX_USED),
        )
        picks, widest = rows * own.top_k, max(2 * own.n_ff, dims.n_embd)
        spots = picks + _LARGEST_TILE * min(own.n_expert, picks)
        at_once = min(spots, max(_RESULT_BYTES // (4 * widest), _LARGEST_TILE))
        yield product_space(rows, dims.n_embd, max(own.n_expert + 8, 2 * own.n_ff_shared))
        yield product_space(rows, own.n_ff_shared, dims.n_embd)
        yield {
            "sums": (at_once * widest, Type.F32),
            "hidden": (at_once * own.n_ff, Type.F16),
            "hidden_scale": (at_once, Type.F32),
            "spots": (picks, Type.I32),
            "sources": (spots, Type.I32),
            "tile_experts": (spots // 8, Type.I32),
        }

    def route(self, x: Tensor, router: Router, out: Routing) -> None:
        rule, products = (
            router.config,
            self._products(
                x, router.norm, [router.logits, *filter(None, [router.shared_expert_gate])]
            ),
        )
        pointers = map(address, (x, router.norm, router.e_score_correction_bias, *out))
        settings = (
            x.shape[1],
            rule.top_k,
            rule.sigmoid,
            rule.normalise,
            rule.n_group,
            rule.topk_group,
        )
        args = struct.pack("7Q6i2f", *pointers, *settings, rule.scale, self._dims.eps)
        self._launch(
            expert_shapes.route(router.logits.weight.shape[0]), (x.shape[0], 2, 1), products + args
        )

    def assign(self, places: Tensor, slots: Mapping[int, int]) -> None:
        words, step = list(chain.from_iterable(slots.items())), 2 * ASSIGN.threads
        for first in range(0, len(words), step):
            own = words[first : first + step]
            args = struct.pack(f"Q{len(own)}i", places.address, *own)
            self._launch(ASSIGN, (1, 1, 1), args.ljust(8 + 4 * step, b"\xff"))

    def cache_admit(
        self, picks: Tensor, layer: int, stack: ExpertWeights, books: CacheState
    ) -> None:
        experts, slots = stack.table.locations.shape[0], books.slot_to_expert.shape[0]
        args = struct.pack(
            "5Q5if", *map(address, (picks, *books)), *picks.shape, layer, experts, slots, HALF_LIFE
        )
        self._launch(LEASE, (1, 1, 1), args)
        if picks.shape[0] > 1:  # one row's matvecs fetch for themselves
            sizes = (part.weight.nbytes for part in (stack.gate, stack.up, stack.down))
            self._launch(
                FETCH,
                (_FETCH_BLOCKS, 1, 1),
                _pack_shelf(stack.table) + struct.pack("4i", experts, *sizes),
            )

    def run_experts(
        self, routing: Routing, stack: ExpertWeights, ranks: Sequence[int], out: Tensor
    ) -> None:
        gate, up, down, shelf, clamped = stack
        first, second = expert_shapes.matvecs(
            self._limits, gate.weight, up.weight.type, down.weight, clamped
        )
        blocks, hidden = max(1, self._limits.multiprocessors // len(ranks)), self._sums
        for chosen, parts, x, to in (
            (first, (gate, up), routing.normed, hidden),
            (second, (down,), hidden, out),
        ):
            rest = struct.pack(
                "3Q32s", routing.topk_ids.address, x.address, to.address, bytes(ranks)
            )
            self._launch(
                chosen,
                (min(blocks, parts[0].weight.shape[0]), len(ranks), 1),
                _pack(shelf, parts) + rest,
            )

    def combine(self, routing: Routing, results: Tensor, x: Tensor) -> None:
        self._add(routing, results, None, range(results.shape[0]), x)

    def add_experts(
        self, routing: Routing, stack: ExpertWeights, experts: range, most_picks: int, x: Tensor
    ) -> None:
        gate, up, down, shelf, clamped = stack
        (rows, used), space = routing.topk_ids.shape, self._space
        busy = shapes.token_tile(min(rows, _SKEW * rows * used // shelf.locations.shape[0]))
        first, second = expert_shapes.matmuls(
            self._limits, gate.weight, up.weight.type, down.weight, busy
        )
        size, picks = first["BLOCK_TOKENS"], min(most_picks, rows * used)
        tiles = min(
            picks, picks // size + len(experts), len(experts) * ceil_div(rows, size)
        )  # at most
        lists = map(
            address, (routing.topk_ids, space["spots"], space["sources"], space["tile_experts"])
        )
        sizes = rows * used, used, experts.start, len(experts), tiles, size
        self._many.load(routing.normed, None)
        self._launch(GROUP, (1, 1, 1), struct.pack("4Q6i", *lists, *sizes))

        hidden_size = gate.weight.shape[0]
        activation = shapes.to_halves(hidden_size, False, True, clamped)
        products = pack_matrices([gate, up]) + struct.pack(
            "2Q3i4x", self._sums.address, 0, 1, 0, 2 * hidden_size
        )
        step = ceil_div(tiles, ceil_div(tiles, space["hidden_scale"].shape[0] // size))
        for start in range(0, tiles, step):
            turn = range(start, min(start + step, tiles))
            spots, hidden = (
                range(turn.start * size, turn.stop * size),
                (space["hidden"], space["hidden_scale"]),
            )
            self._multiply(first, shelf, (gate, up), turn, space["halves"], space["token_scale"])
            rest = struct.pack(
                "5Qf4x", 0, 0, *map(address, (*hidden, space["sources"].rows(spots.start, 1))), 0
            )
            self._launch(activation, (len(spots), 1, 1), products + rest)
            self._multiply(second, shelf, (down,), turn, *hidden)
            self._add(routing, self._sums, space["spots"], spots, x)

    def add_shared(
        self,
        normed: Tensor,
        gate: Linear,
        up: Linear,
        down: Linear,
        valves: Tensor | None,
        x: Tensor,
    ) -> None:
        rows, hidden = x.shape[0], self._sums.view(0, (1, gate.weight.shape[0]), Type.F32)
        as_scale = not (valves and (down.scale or down.bias))  # one row's valve can stand in for it
        if (
            as_scale
            and self._matvec(normed, None, [gate, up], hidden, GATE)
            and self._matvec(hidden, None, [down._replace(scale=valves or down.scale)], x, ADD)
        ):
            return
        self._many.load(normed, None)
        self._many.load_gated(self._many.multiply([gate, up], rows), rows, hidden.shape[1])
        self._finish(self._many.multiply([down], rows), x, True, valves)

    def _multiply(
        self,
        chosen: Kernel,
        shelf: ExpertTable,
        parts: Sequence[Linear],
        tiles: range,
        x: Tensor,
        scales: Tensor,
    ) -> None:
        experts = self._space["tile_experts"].rows(tiles.start, 1)
        sources = self._space["sources"].rows(tiles.start * chosen["BLOCK_TOKENS"], 1)
        blocks = len(parts) * ceil_div(
            parts[0].weight.shape[0], chosen.threads // 2 * chosen["WARP_TILES"]
        )
        rest = struct.pack("5Q", *map(address, (experts, sources, x, scales, self._sums)))
        self._launch(chosen, (blocks, len(tiles), 1), _pack(shelf, parts) + rest)

    def _add(
        self, routing: Routing, results: Tensor, spots: Tensor | None, held: range, x: Tensor
    ) -> None:
        (rows, n_embd), chosen = x.shape, expert_shapes.add_picks(routing.topk_ids.shape[1])
        args = struct.pack(
            "4Q3i4x",
            *map(address, (results, spots, routing.topk_weights, x)),
            held.start,
            len(held),
            n_embd,
        )
        self._launch(chosen, (ceil_div(n_embd, 4 * chosen.threads), rows, 1), args)


def _pack_shelf(shelf: ExpertTable) -> bytes:
    return struct.pack("3Qq", *map(address, shelf), shelf.slots.shape[1])


def _pack(shelf: ExpertTable, parts: Sequence[Linear]) -> bytes:
    stacked = (
        struct.pack(
            "2Q2i",
            address(bias),
            address(scale),
            weight.shape[0],
            bool(scale and scale.shape[0] > 1),
        )
        for weight, bias, scale in parts
    )
    return _pack_shelf(shelf) + b"".join(stacked).ljust(48, b"\0")
