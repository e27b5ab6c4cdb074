"""The ops as kernel launches. One row takes the fused matvec; more rows take tensor cores."""

import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.base import Backend
from ntx_gds.backend.cpu.core import candidates_of
from ntx_gds.backend.cuda.launch import attention as attention_shapes
from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.launch.attention import MAX_QUERIES
from ntx_gds.backend.cuda.launch.core import ADD, GATE, ROPE, SHORTLIST_CAPACITY, STORE, Limits
from ntx_gds.backend.cuda.ops.gemm import (
    Gemm,
    Launcher,
    address,
    columns_of,
    formats_of,
    pack_matrices,
)
from ntx_gds.backend.ops.core import LOGIT_ROWS, Dims, Linear, Ops, Rows, TopLogits
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB, ceil_div

Space = Mapping[
    str, tuple[int, Type]
]  # values by name. All ops share what has the same name, for one op's time

_FEW_QUERIES = 16
_MAX_SPLITS = 32
_TILE_BYTES = 128 * MIB
_NO_ROPE = bytes(32)
_LIST = np.dtype(  # of kernels/misc/topk_logits.cu
    [
        ("count", "i4"),
        ("log_total", "f4"),
        ("tokens", "i4", SHORTLIST_CAPACITY),
        ("logits", "f4", SHORTLIST_CAPACITY),
    ]
)


def product_space(rows: int, columns: int, results: int) -> Space:
    """For so many rows times matrices that are so wide, and that give so many results together."""
    return {
        "sums": (
            max(rows, 4 * LOGIT_ROWS) * (results + 24),
            Type.F32,
        ),  # few rows need room for slices
        "halves": (max(rows, LOGIT_ROWS) * columns, Type.F16),
        "token_scale": (max(rows, LOGIT_ROWS), Type.F32),
        "tile": (min(_TILE_BYTES // 2, max(min(results, columns), 256) * columns), Type.F16),
    }


def check_sizes(*sizes: tuple[str, int, int, int]) -> None:
    """Each is a name, the model's value, what that must be a multiple of, and the most it may be."""
    for name, value, step, most in sizes:
        if value % step or value > most:
            steps = f"a multiple of {step}, " if step > 1 else ""
            raise NtxError(
                f"The model's {name} is {value}; the CUDA kernels need {steps}up to {most}. Use --backend cpu."
            )


class CudaOps(Ops):
    @staticmethod
    def needs(limits: Limits, dims: Dims, rows: int) -> Iterator[Space]:
        """Raises if the kernels cannot take the model. Each kind of ops lists its own needs alone."""
        check_sizes(
            ("width", dims.n_embd, 32, 1 << 16), ("feed-forward width", dims.n_ff, 32, 1 << 17)
        )
        if not dims.kv_lora_rank:
            check_sizes(
                ("head size", dims.head_dim, 16, 256),
                ("width of all heads", dims.heads * dims.head_dim, 32, 1 << 16),
                ("number of heads to a KV head", dims.heads // dims.kv_heads, 1, MAX_QUERIES),
            )
        yield product_space(rows, dims.n_embd, 2 * dims.n_ff)
        yield product_space(rows, dims.n_ff, dims.n_embd)
        yield {
            "sums": (LOGIT_ROWS * (dims.vocab_size + 8), Type.F32),
            "arrivals": (limits.multiprocessors, Type.I32),
            "shortlists": (LOGIT_ROWS * _LIST.itemsize, Type.I8),
        }
        if not dims.kv_lora_rank:
            q_width, kv_width = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
            yield product_space(rows, dims.n_embd, q_width + 2 * kv_width)
            yield product_space(rows, q_width, dims.n_embd)
            yield {
                "sums": (limits.multiprocessors * MAX_QUERIES * (dims.head_dim + 4), Type.F32)
            }  # split keys

    def __init__(
        self, backend: Backend, launcher: Launcher, dims: Dims, space: Mapping[str, Tensor]
    ) -> None:
        self._backend, self._launch, self._limits, self._dims = (
            backend,
            launcher.launch,
            launcher.limits,
            dims,
        )
        self._space, self._sums, self._arrivals = space, space["sums"], space["arrivals"]
        self._shortlists = space["shortlists"].view(0, (LOGIT_ROWS, _LIST.itemsize))
        self._many = Gemm(launcher, space, "sums", dims.eps)
        self._host_lists = backend.alloc_pinned(self._shortlists.nbytes).view(_LIST)
        backend.from_host(np.zeros(self._arrivals.shape, np.int32), self._arrivals)

    def tile_rows(self, longest: int) -> int:
        group = self._dims.heads // self._dims.kv_heads
        return (_FEW_QUERIES if longest * group <= _FEW_QUERIES else MAX_QUERIES) // group

    def dequantize(self, blocks: Tensor, out: Tensor) -> None:
        self._many.dequantize(blocks, out)

    def requantize(self, blocks: Tensor, out: Tensor) -> None:
        self._many.convert(shapes.shrink(blocks.type), blocks, out)

    def copy_rows(
        self, source: Tensor, source_rows: Tensor | None, out: Tensor, out_rows: Tensor | None
    ) -> None:
        indices = source_rows or out_rows
        assert indices
        pointers = (source.address, address(source_rows), out.address, address(out_rows))
        self._launch(
            shapes.COPY_ROWS,
            (indices.shape[0], 1, 1),
            struct.pack("4Qq", *pointers, source.row_bytes // 16),
        )

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        out: Tensor,
        *,
        norm: Tensor | None = None,
        add: bool = False,
    ) -> None:
        if not self._matvec(x, norm, [layer], out, ADD if add else STORE):
            self._many.load(x, norm)
            self._finish(self._many.multiply([layer], x.shape[0]), out, add)

    def feed_forward(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear, down: Linear) -> None:
        hidden = self._sums.view(0, (1, gate.weight.shape[0]), Type.F32)
        if self._matvec(x, norm, [gate, up], hidden, GATE):
            self.linear(hidden, down, x, add=True)
            return
        self._many.load(x, norm)
        self._many.load_gated(
            self._many.multiply([gate, up], x.shape[0]), x.shape[0], hidden.shape[1]
        )
        self._finish(self._many.multiply([down], x.shape[0]), x, add=True)

    def project_qkv(
        self,
        x: Tensor,
        norm: Tensor,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        self._project_heads(x, norm, qkv, head_norms, angles, rows, cache, out)

    def attention(self, q: Tensor, rows: Rows, cache: Tensor, out: Tensor) -> None:
        self._attend_heads(q, rows, cache, out)

    def top_logits(self, logits: Tensor, wanted: int) -> list[TopLogits]:
        rows, vocabulary = logits.shape
        if wanted <= SHORTLIST_CAPACITY // 2:
            args = struct.pack("2Q2i", logits.address, self._shortlists.address, vocabulary, wanted)
            self._launch(shapes.SHORTLIST, (rows, 1, 1), args)
            self._backend.compute.download(self._shortlists.rows(0, rows), self._host_lists)
            self._backend.compute.sync()
            lists = self._host_lists[:rows]
            if lists["count"].max() <= SHORTLIST_CAPACITY:
                return [
                    TopLogits(tokens[:count].copy(), values[:count].copy(), logsumexp)
                    for count, logsumexp, tokens, values in lists.tolist()
                ]
        return [candidates_of(row, wanted) for row in self._backend.to_host(logits)]

    def _project_heads(
        self,
        x: Tensor,
        norm: Tensor,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
    ) -> None:
        dims, tokens, rope_size = self._dims, x.shape[0], 2 * angles.shape[1]
        rope = struct.pack(
            "4Q", angles.address, rows.positions.address, rows.slot_mapping.address, cache.address
        )
        # Norms and 8-bit scales span rows that different warps compute, so they cannot be fused.
        plain = (
            not head_norms and dims.kv_type == "f16" and not gates and rope_size == dims.head_dim
        )
        if plain and self._matvec(x, norm, qkv, out, ROPE, rope):
            return
        products = self._products(x, norm, qkv)
        chosen = attention_shapes.rope_store(dims, rope_size, gates is not None)
        rest = struct.pack(
            "3Qf4xQ",
            *map(address, head_norms or (None, None)),
            out.address,
            dims.eps,
            address(gates),
        )
        warps = sum(layer.weight.shape[0] for layer in qkv) // dims.head_dim
        self._launch(
            chosen, (ceil_div(warps, chosen.threads // 32), tokens, 1), products + rope + rest
        )

    def _attend_heads(
        self,
        q: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
        sinks: Tensor | None = None,
        window: int = 0,
    ) -> None:
        dims, tiles = self._dims, rows.tiles.shape[0]
        few = rows.tile_rows * dims.heads // dims.kv_heads <= _FEW_QUERIES
        chosen = attention_shapes.attention(
            self._limits, dims, few, gates is not None, sinks is not None, window
        )
        most = min(_MAX_SPLITS, ceil_div(window, chosen["STEP_KEYS"])) if window else _MAX_SPLITS
        splits = max(1, min(most, self._limits.multiprocessors // (tiles * dims.kv_heads)))
        tensors = (
            q,
            cache,
            rows.tiles,
            rows.page_table,
            rows.visible,
            rows.tree_mask,
            out,
            self._sums,
            self._arrivals,
        )
        pitches = rows.page_table.shape[1], rows.tree_mask.shape[1]
        args = struct.pack(
            "9Q2i2Q", *map(address, tensors), *pitches, address(gates), address(sinks)
        )
        self._launch(chosen, (dims.kv_heads, tiles, splits), args)

    def _products(self, x: Tensor, norm: Tensor, layers: Sequence[Linear]) -> bytes:
        """Leaves them in the workspace, for a kernel that finishes them."""
        if self._matvec(x, norm, layers, self._sums, STORE):
            return self._many.finished(layers)
        self._many.load(x, norm)
        return self._many.multiply(layers, x.shape[0])

    def _matvec(
        self,
        x: Tensor,
        norm: Tensor | None,
        layers: Sequence[Linear],
        out: Tensor,
        epilogue: int,
        rope: bytes = _NO_ROPE,
    ) -> bool:
        """Launches nothing, and says so, if there are several rows or the row is too long for shared memory."""
        dims = self._dims if epilogue == ROPE else None
        chosen = x.shape[0] == 1 and shapes.matvec(
            self._limits, formats_of(layers), columns_of(layers), norm is not None, epilogue, dims
        )
        if chosen:
            rest = struct.pack("3Qf4x", x.address, address(norm), out.address, self._dims.eps)
            self._launch(
                chosen, (self._limits.multiprocessors, 1, 1), pack_matrices(layers) + rope + rest
            )
        return bool(chosen)

    def _finish(
        self, products: bytes, out: Tensor, add: bool, factors: Tensor | None = None
    ) -> None:
        tokens, n_embd = out.shape
        blocks = ceil_div(n_embd, 4 * shapes.FINISH[add].threads)
        self._launch(
            shapes.FINISH[add],
            (blocks, tokens, 1),
            products + struct.pack("2Q", out.address, address(factors)),
        )
