"""Each op in plain NumPy: the specification that the kernels are tested against."""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims, Linear, Ops, Rows, TopLogits
from ntx_gds.backend.tensor import Tensor

_P = ParamSpec("_P")
_Self = TypeVar("_Self", bound="CpuOps")
_TILE_VALUES = 1 << 22  # of a matrix, decoded at a time
_LARGEST_HALF = 65504.0


def as_bytes(tensor: Tensor) -> Array:
    return np.frombuffer(
        memoryview((ctypes.c_uint8 * tensor.nbytes).from_address(tensor.address)), np.uint8
    )


def as_array(tensor: Tensor) -> Array:
    """Floats and indices as such; anything else as rows of bytes."""
    if tensor.type in (Type.F32, Type.I32):
        return (
            as_bytes(tensor)
            .view(np.float32 if tensor.type == Type.F32 else np.int32)
            .reshape(tensor.shape)
        )
    return as_bytes(tensor).reshape(tensor.shape[0], -1)


class Decoder:
    """Weights as floats. Decoding takes ten times longer than multiplying, so spare memory keeps the results."""

    def __init__(self) -> None:
        self.kept: dict[Tensor, Array] = {}
        self.kept_bytes = 0
        self._constants: list[range] = []
        self._spare_bytes = 0

    def allow(self, constants: Tensor, spare_bytes: int) -> None:
        self._constants.append(range(constants.address, constants.address + constants.nbytes))
        self._spare_bytes = spare_bytes

    def __call__(self, blocks: Tensor) -> Array:
        if blocks.type == Type.F32:
            return as_array(blocks)
        if blocks in self.kept:
            return self.kept[blocks]
        values: Array = dequantize(as_array(blocks), blocks.type)
        fits = self.kept_bytes + values.nbytes <= self._spare_bytes
        if fits and any(blocks.address in constants for constants in self._constants):
            self.kept[blocks] = values
            self.kept_bytes += values.nbytes
        return values


def queued(op: Callable[Concatenate[_Self, _P], None]) -> Callable[Concatenate[_Self, _P], None]:
    @wraps(op)
    def queue(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        def work() -> None:
            with np.errstate(all="ignore"):  # damaged weights are reported once, from the logits
                op(self, *args, **kwargs)

        self.run(work)

    return queue


class CpuOps(Ops):
    def __init__(
        self,
        dims: Dims,
        run: Callable[[Callable[[], None]], None],
        sync: Callable[[], None],
        decode: Decoder,
    ) -> None:
        self.dims, self.run, self._sync, self._decode = dims, run, sync, decode

    def tile_rows(self, longest: int) -> int:
        return 64

    @queued
    def dequantize(self, blocks: Tensor, out: Tensor) -> None:
        as_array(out)[:] = self._decode(blocks)

    @queued
    def requantize(self, blocks: Tensor, out: Tensor) -> None:
        for source, target in zip(_tiles(blocks), _tiles(out), strict=True):
            as_array(target)[:] = quantize(dequantize(as_array(source), source.type), Type.Q4_0)

    @queued
    def copy_rows(
        self, source: Tensor, source_rows: Tensor | None, out: Tensor, out_rows: Tensor | None
    ) -> None:
        if source_rows:
            as_array(out)[: source_rows.shape[0]] = as_array(source)[as_array(source_rows)]
        elif out_rows:
            as_array(out)[as_array(out_rows)] = as_array(source)[: out_rows.shape[0]]

    @queued
    def linear(
        self,
        x: Tensor,
        layer: Linear,
        out: Tensor,
        *,
        norm: Tensor | None = None,
        add: bool = False,
    ) -> None:
        y = self._apply(layer, self._norm(as_array(x), norm) if norm else as_array(x))
        as_array(out)[:] = as_array(out) + y if add else y

    @queued
    def feed_forward(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear, down: Linear) -> None:
        as_array(x)[:] += self._gated(self._norm(as_array(x), norm), gate, up, down)

    @queued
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
        self._place(*self._heads(x, norm, qkv), head_norms, angles, rows, cache, out)

    @queued
    def attention(self, q: Tensor, rows: Rows, cache: Tensor, out: Tensor) -> None:
        as_array(out)[:] = self._attend(as_array(q), rows, cache, self.dims.head_dim**-0.5).reshape(
            out.shape
        )

    def top_logits(self, logits: Tensor, wanted: int) -> list[TopLogits]:
        self._sync()
        return [candidates_of(row, wanted) for row in as_array(logits)]

    def _heads(
        self, x: Tensor, norm: Tensor, qkv: tuple[Linear, Linear, Linear]
    ) -> tuple[Array, Array, Array]:
        h = self._norm(as_array(x), norm)
        q, k, v = (self._apply(layer, h).reshape(len(h), -1, self.dims.head_dim) for layer in qkv)
        return q, k, v

    def _place(
        self,
        q: Array,
        k: Array,
        v: Array,
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        if head_norms:
            q, k = self._norm(q, head_norms[0]), self._norm(k, head_norms[1])
        turn = as_array(angles)[as_array(rows.positions), None]
        as_array(out)[:] = self._rotate(q, turn).reshape(out.shape)
        self._store(np.stack([self._rotate(k, turn), v], axis=1), rows, cache)

    def _store(self, kv: Array, rows: Rows, cache: Tensor) -> None:
        entries = pack_entries(kv, self.dims)
        as_array(cache)[as_array(rows.slot_mapping), : entries.shape[1]] = entries

    def _attend(
        self,
        q: Array,
        rows: Rows,
        cache: Tensor,
        scale: float,
        sinks: Array | None = None,
        window: int = 0,
    ) -> Array:
        """[row, head, value]"""
        dims = self.dims
        queries = q.reshape(len(q), dims.kv_heads, dims.heads // dims.kv_heads, dims.head_dim)
        results = np.empty((*queries.shape[:-1], dims.kv_lora_rank or dims.head_dim), np.float32)
        sink = np.float32(-np.inf) if sinks is None else sinks.reshape(dims.kv_heads, -1, 1, 1)
        for first, count, sequence, keys, common in as_array(rows.tiles):
            own, start = slice(first, first + count), max(common - window, 0) if window else 0
            seen, index = (
                _seen(as_array(rows.visible)[own], as_array(rows.tree_mask)[own], keys),
                np.arange(start, keys),
            )
            if window:
                seen &= seen[:, ::-1].cumsum(1)[:, ::-1] <= window
            entries = (
                as_array(rows.page_table)[sequence, index // PAGE_SIZE] * PAGE_SIZE
                + index % PAGE_SIZE
            )
            kv = unpack_entries(as_array(cache)[entries], dims).transpose(1, 2, 0, 3)[:, :, None]
            scores = queries[own].transpose(1, 2, 0, 3) @ kv[0].swapaxes(-1, -2) * np.float32(scale)
            scores = np.where(
                seen[:, start:], scores, np.float32(-np.inf)
            )  # [KV head, group, row, key]
            top = np.maximum(scores.max(-1, keepdims=True), sink)
            shares = np.exp(scores - top)
            total = shares.sum(-1, keepdims=True) + np.exp(sink - top)
            results[own] = (shares @ kv[-1, ..., : results.shape[-1]] / total).transpose(2, 0, 1, 3)
        return results.reshape(len(q), dims.heads, -1)

    def _norm(self, x: Array, weight: Tensor) -> Array:
        normed: Array = (
            x
            / np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(self.dims.eps))
            * as_array(weight)
        )
        return normed

    def _gated(self, h: Array, gate: Linear, up: Linear, down: Linear) -> Array:
        g = self._apply(gate, h)
        return self._apply(down, g / (1 + np.exp(-g)) * self._apply(up, h))

    def _apply(self, layer: Linear, x: Array) -> Array:
        y: Array = np.concatenate(
            [x @ self._decode(tile).T for tile in _tiles(layer.weight)], axis=1
        )
        if layer.scale:
            y *= as_array(layer.scale)
        if layer.bias:
            y += as_array(layer.bias)
        return y

    def _rotate(self, heads: Array, turn: Array) -> Array:
        pairs, end = turn.shape[-2], 2 * turn.shape[-2]
        if self.dims.rope_neox:
            a, b = np.s_[..., 0:pairs:1], np.s_[..., pairs:end:1]
        else:
            a, b = np.s_[..., 0:end:2], np.s_[..., 1:end:2]
        cos, sin, out = turn[..., 0], turn[..., 1], heads.copy()
        out[a], out[b] = heads[a] * cos - heads[b] * sin, heads[a] * sin + heads[b] * cos
        return out


def sigmoid(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-x))
    return y


def _tiles(matrix: Tensor) -> list[Tensor]:
    count, columns = matrix.shape
    step = max(1, _TILE_VALUES // columns)
    return [matrix.rows(first, min(step, count - first)) for first in range(0, count, step)]


def _seen(visible: Array, tree_mask: Array, keys: int) -> Array:
    """[row, key]: whether the row attends to the key."""
    bit = np.arange(keys) - visible[:, None]
    bits = np.pad(
        np.unpackbits(tree_mask.view(np.uint8), axis=1, bitorder="little"), ((0, 0), (0, 1))
    )
    seen: Array = (bit < 0) | (
        np.take_along_axis(bits, np.clip(bit, 0, bits.shape[1] - 1), axis=1) == 1
    )
    return seen


def pack_entries(kv: Array, dims: Dims) -> Array:
    """[token, key or value, KV head, value] floats to the bytes of cache entries."""
    values = np.clip(kv, -_LARGEST_HALF, _LARGEST_HALF).reshape(len(kv), -1)
    if dims.kv_type == "f16":
        return values.astype(np.float16).view(np.uint8)
    runs = values.reshape(len(kv), -1, 32)
    scales = np.abs(runs).max(-1) / np.float32(127)
    levels = (
        np.rint(runs / np.where(scales > 0, scales, 1)[..., None])
        .astype(np.int8)
        .reshape(len(kv), -1)
    )
    return np.concatenate([levels.view(np.uint8), scales.astype(np.float16).view(np.uint8)], axis=1)


def unpack_entries(entries: Array, dims: Dims) -> Array:
    count = dims.kv_slot_values
    if dims.kv_type == "f16":
        values = entries.view(np.float16).astype(np.float32)
    else:
        scales = entries[:, count : count + count // 16].view(np.float16).astype(np.float32)
        values = entries[:, :count].view(np.int8).reshape(len(entries), -1, 32) * scales[..., None]
    return values.reshape(len(entries), -1, dims.kv_heads, dims.head_dim)


def logsumexp(logits: Array) -> Array:
    """log(sum(exp(logits))) along the last axis."""
    with np.errstate(invalid="ignore"):
        top = logits.max(-1, keepdims=True)
        total: Array = top[..., 0] + np.log(np.exp(logits - top).sum(-1, dtype=np.float64))
    return total


def candidates_of(logits: Array, wanted: int) -> TopLogits:
    floor = np.partition(logits, -wanted)[-wanted] if wanted < len(logits) else -np.inf
    tokens = np.flatnonzero(logits >= floor)
    return TopLogits(tokens, logits[tokens], float(logsumexp(logits)))
