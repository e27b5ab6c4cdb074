"""Implements `Ops` in plain NumPy, as the specification that the kernels are tested against."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.formulas import rms, rotate, sigmoid
from ntx_gds.backend.ops.activation import SWIGLU, Activation, GateFunction
from ntx_gds.backend.ops.core import (
    COPY_FIELDS,
    Dims,
    KVType,
    Linear,
    Ops,
    TopLogits,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.modelfile.tensor_types import dequantize

_Params = ParamSpec("_Params")
_Ops = TypeVar("_Ops", bound="CpuOps")

_TILE_VALUES = 1 << 22  # This many values of a matrix are dequantised at a time.
_ATTENTION_TILE_ROWS = 64
_CACHED_VIEWS = 4096  # A view owns no memory, and making one takes longer than a small op.
_GPT_OSS_SLOPE = 1.702
_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715


def as_bytes(tensor: Tensor) -> Array:
    """Returns a flat, writable view of the tensor's bytes."""
    memory = (ctypes.c_uint8 * tensor.nbytes).from_address(tensor.address)
    return np.frombuffer(memoryview(memory), np.uint8)


@lru_cache(maxsize=_CACHED_VIEWS)
def as_array(tensor: Tensor) -> Array:
    """Returns a writable view: float32 or int32 in the tensor's shape, or else [row, byte]."""
    if tensor.type == Type.F32:
        return as_bytes(tensor).view(np.float32).reshape(tensor.shape)
    if tensor.type == Type.I32:
        return as_bytes(tensor).view(np.int32).reshape(tensor.shape)
    return as_bytes(tensor).reshape(tensor.shape[0], -1)


def queued(
    op: Callable[Concatenate[_Ops, _Params], None],
) -> Callable[Concatenate[_Ops, _Params], None]:
    """Makes an op run on the compute stream, where tests may delay it as a GPU would."""

    @wraps(op)
    def queue(self: _Ops, /, *args: _Params.args, **kwargs: _Params.kwargs) -> None:
        def work() -> None:
            with np.errstate(all="ignore"):  # Damaged weights are reported once, from the logits.
                op(self, *args, **kwargs)

        self.run(work)

    return queue


class CpuOps(Ops):
    """The ops that every model uses, and the steps that the other families of ops build on.

    `run` and `sync` are the compute stream's.
    """

    def __init__(
        self, dims: Dims, run: Callable[[Callable[[], None]], None], sync: Callable[[], None]
    ) -> None:
        self.dims = dims
        self.run = run
        self._sync = sync

    @property
    def kv_type(self) -> KVType:
        return self.dims.kv_type

    def tile_rows(self, longest: int) -> int:
        return _ATTENTION_TILE_ROWS

    @queued
    def dequantize(self, blocks: Tensor, out: Tensor) -> None:
        as_array(out)[:] = self._dequantize(blocks)

    @queued
    def requantize(self, blocks: Tensor, out: Tensor) -> None:
        for source, target in zip(_tiles(blocks), _tiles(out), strict=True):
            values = dequantize(as_array(source), source.type)
            as_array(target)[:] = quantize(values, Type.Q4_0)

    @queued
    def copy_rows(
        self, source: Tensor, source_rows: Tensor | None, out: Tensor, out_rows: Tensor | None
    ) -> None:
        if source_rows:
            as_array(out)[: source_rows.shape[0]] = as_array(source)[as_array(source_rows)]
        elif out_rows:
            as_array(out)[as_array(out_rows)] = as_array(source)[: out_rows.shape[0]]

    @queued
    def copy_in_order(self, memory: Tensor, copies: Tensor) -> None:
        data = as_bytes(memory)
        for source, target, size in as_bytes(copies).view(np.int64).reshape(-1, COPY_FIELDS):
            data[target : target + size] = data[source : source + size]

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
        y = self._linear(layer, self._normed(x, norm))
        if add:
            as_array(out)[:] += y
        else:
            as_array(out)[:] = y

    @queued
    def feed_forward(
        self,
        x: Tensor,
        norm: Tensor | None,
        gate: Linear,
        up: Linear,
        down: Linear,
        out: Tensor,
        activation: Activation = SWIGLU,
    ) -> None:
        h = self._normed(x, norm)
        as_array(out)[:] += self._feed_forward(h, gate, up, down, activation)

    def top_logits(self, logits: Tensor, top_k: int) -> list[TopLogits]:
        self._sync()
        return [top_logits_of(row, top_k) for row in as_array(logits)]

    def _normed(self, x: Tensor, norm: Tensor | None) -> Array:
        """Returns an op's input, after its norm if it has one."""
        return self._rms_norm(as_array(x), norm) if norm else as_array(x)

    def _rms_norm(self, x: Array, weight: Tensor) -> Array:
        normed: Array = x / rms(x, self.dims.eps) * as_array(weight)
        return normed

    def _dequantize(self, blocks: Tensor) -> Array:
        """Returns a matrix of any weight type as float32. That of an F32 matrix is a view."""
        if blocks.type == Type.F32:
            return as_array(blocks)
        values: Array = dequantize(as_array(blocks), blocks.type)
        return values

    def _matmul(self, x: Array, weight: Tensor) -> Array:
        """Returns x @ weight.T."""
        parts = [x @ self._dequantize(tile).T for tile in _tiles(weight)]
        return np.concatenate(parts, axis=1)

    def _linear(self, layer: Linear, x: Array) -> Array:
        y = self._matmul(x, layer.weight)
        if layer.scale:
            y *= as_array(layer.scale)
        if layer.bias:
            y += as_array(layer.bias)
        return y

    def _swiglu(self, gate: Array, up: Array) -> Array:
        """Returns silu(gate) * up."""
        gated: Array = gate / (1 + np.exp(-gate)) * up
        return gated

    def _geglu(self, gate: Array, up: Array) -> Array:
        """Returns gelu(gate) * up. GELU's (1 + tanh(z)) / 2 is sigmoid(2 * z)."""
        slope = _GELU_SLOPE * (1 + _GELU_CUBIC * gate * gate)
        gated: Array = gate * sigmoid(slope * gate) * up
        return gated

    def _activate(self, gate: Array, up: Array, activation: Activation) -> Array:
        function, limit = activation
        if limit:
            gate = np.minimum(gate, limit)
            up = np.clip(up, -limit, limit)
        if function is GateFunction.SWIGLU:
            return self._swiglu(gate, up)
        if function is GateFunction.GEGLU:
            return self._geglu(gate, up)
        gated: Array = gate * sigmoid(_GPT_OSS_SLOPE * gate) * (up + 1)
        return gated

    def _feed_forward(
        self, h: Array, gate: Linear, up: Linear, down: Linear, activation: Activation
    ) -> Array:
        gated = self._activate(self._linear(gate, h), self._linear(up, h), activation)
        return self._linear(down, gated)

    def _rope(self, heads: Array, angles: Tensor) -> Array:
        """Returns `heads`, [row, head, value], with their leading values rotated in pairs."""
        return rotate(heads, as_array(angles), neox=self.dims.rope_neox)


def logsumexp(logits: Array) -> Array:
    """Returns log(sum(exp(logits))) along the last axis, as float64."""
    with np.errstate(invalid="ignore"):
        row_max = logits.max(-1, keepdims=True)
        row_sum = np.exp(logits - row_max).sum(-1, dtype=np.float64)
        result: Array = row_max[..., 0] + np.log(row_sum)
    return result


def top_logits_of(logits: Array, top_k: int) -> TopLogits:
    """Returns the top-k of one row of logits, with all that tie with them."""
    threshold = np.partition(logits, -top_k)[-top_k] if top_k < len(logits) else -np.inf
    token_ids = np.flatnonzero(logits >= threshold)
    return TopLogits(token_ids, logits[token_ids], float(logsumexp(logits)))


def _tiles(matrix: Tensor) -> list[Tensor]:
    """Splits a matrix into runs of rows that are small enough to dequantise."""
    rows, columns = matrix.shape
    tile_rows = max(1, _TILE_VALUES // columns)
    return [matrix.rows(first, min(tile_rows, rows - first)) for first in range(0, rows, tile_rows)]
