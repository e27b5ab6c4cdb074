"""Implements `Ops` as kernel launches. One row takes the fused matvec, and more take a GEMM."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.cpu.core import top_logits_of
from ntx_gds.backend.cuda.launch.attention import attention_tile_rows
from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, Launcher, Limits
from ntx_gds.backend.cuda.launch.core import (
    ADD_EPILOGUE,
    COPY_IN_ORDER,
    COPY_ROWS,
    STORE_EPILOGUE,
    TOPK_CAPACITY,
    TOPK_LOGITS,
    Epilogue,
    RopeHeads,
    matvec_kernel,
)
from ntx_gds.backend.cuda.ops.cores import MATVEC, CoreHandoff
from ntx_gds.backend.cuda.ops.gemm import (
    OUTPUT_ALIGNMENT,
    Gemm,
    GemmResults,
    columns_of,
    final_results,
    formats_of,
    gemm_needs,
    pack_matrices,
)
from ntx_gds.backend.cuda.ops.workspace import Workspace, WorkspaceSizes
from ntx_gds.backend.cuda.source import NestedStruct
from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.ops.core import LOGIT_ROWS, Dims, KVType, Linear, Ops, Rows, TopLogits
from ntx_gds.backend.ops.cores import CoreLink, CoreOps
from ntx_gds.backend.ops.gqa import GqaDims
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import ceil_div

THREAD_VALUES = 4  # A thread of an elementwise kernel takes a float4.

_ROPE = NestedStruct("attention/kv.cuh", "Rope")

# This is how the host reads `struct TopkList` of kernels/misc/topk_logits.cu.
TOPK_LIST = np.dtype(
    [
        ("count", "i4"),
        ("logsumexp", "f4"),
        ("token_ids", "i4", TOPK_CAPACITY),
        ("logits", "f4", TOPK_CAPACITY),
    ]
)


def check_size(name: str, value: int, *, multiple_of: int = 1, at_most: int) -> None:
    """Raises NtxError if the kernels cannot take one of the model's sizes."""
    if value % multiple_of or value > at_most:
        multiple = f"a multiple of {multiple_of}, " if multiple_of > 1 else ""
        raise NtxError(
            f"The model's {name} is {value}; the CUDA kernels need {multiple}up to {at_most}. "
            "Use --backend cpu."
        )


def pack_rope(angles: Tensor | None, rows: Rows, cache: Tensor) -> bytes:
    """Returns a `struct Rope`, with which a kernel rotates keys and stores them in the cache."""
    return _ROPE.pack(
        cos_sin=angles, slot_mapping=rows.slot_mapping, kv_cache=cache, page_bytes=cache.shape[1]
    )


class CudaOps(Ops, CoreOps):
    """The ops that every model uses, and the steps that the other families of ops build on.

    `host_topk_lists` is pinned memory of the size of the workspace's `topk_lists`.
    """

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        """Yields the workspace that each op of this family needs, without its base class's.

        Raises NtxError if the kernels cannot take the model.
        """
        check_size("width", dims.n_embd, multiple_of=32, at_most=1 << 16)
        check_size("feed-forward width", dims.n_ff, multiple_of=32, at_most=1 << 17)
        yield gemm_needs(max_rows, dims.n_embd, 2 * dims.n_ff)
        yield gemm_needs(max_rows, dims.n_ff, dims.n_embd)
        yield WorkspaceSizes(
            accumulators=LOGIT_ROWS * (dims.vocab_size + OUTPUT_ALIGNMENT),
            arrivals=limits.multiprocessors,
            topk_lists=LOGIT_ROWS * TOPK_LIST.itemsize,
        )

    def __init__(
        self,
        backend: Backend,
        launcher: Launcher,
        dims: Dims,
        workspace: Workspace,
        host_topk_lists: Array,
    ) -> None:
        self._backend = backend
        self._launcher = launcher
        self._limits = launcher.limits
        self._dims = dims
        self._workspace = workspace
        self._gemm = Gemm(launcher, workspace, dims.eps, accumulators=workspace.accumulators)
        self._topk_lists = workspace.topk_lists.view(0, (LOGIT_ROWS, TOPK_LIST.itemsize))
        self._host_topk_lists = host_topk_lists.view(TOPK_LIST)
        self._gqa_layers = tuple(dims.all_extras(GqaDims))
        self._handoff: CoreHandoff | None = None

    @property
    def kv_type(self) -> KVType:
        return self._dims.kv_type

    def with_cores(self, link: CoreLink) -> Self:
        ops = copy.copy(self)
        ops._handoff = CoreHandoff(self._launcher, link)
        return ops

    def can_split(self, matrices: Sequence[Tensor]) -> bool:
        layers = [Linear(matrix) for matrix in matrices]
        kernel = matvec_kernel(self._limits, formats_of(layers), columns_of(layers), Epilogue.STORE)
        return kernel is not None

    def end_core_pass(self, passes_begun: int, host_totals: Tensor) -> None:
        assert self._handoff
        self._handoff.end_pass(passes_begun, host_totals)

    def tile_rows(self, longest: int) -> int:
        return attention_tile_rows(self._gqa_layers, longest)

    def dequantize(self, blocks: Tensor, out: Tensor) -> None:
        self._gemm.dequantize(blocks, out)

    def requantize(self, blocks: Tensor, out: Tensor) -> None:
        self._gemm.requantize(blocks, out)

    def copy_rows(
        self, source: Tensor, source_rows: Tensor | None, out: Tensor, out_rows: Tensor | None
    ) -> None:
        indices = source_rows or out_rows
        assert indices
        self._launcher.launch(
            COPY_ROWS,
            (indices.shape[0], 1, 1),
            source=source,
            source_rows=source_rows,
            out=out,
            out_rows=out_rows,
            row_chunks=source.row_bytes // CHUNK_BYTES,
        )

    def copy_in_order(self, memory: Tensor, copies: Tensor) -> None:
        num_lists, list_length, _ = copies.shape
        self._launcher.launch(
            COPY_IN_ORDER, (num_lists, 1, 1), memory=memory, copies=copies, list_length=list_length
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
        epilogue = Epilogue.ADD if add else Epilogue.STORE
        if self._try_matvec(x, norm, [layer], out, epilogue):
            return
        self._gemm.load(x, norm)
        results = self._gemm.multiply([layer], x.shape[0])
        self._epilogue(results, out, add=add)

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
        hidden = self._hidden_row(gate)
        if self._try_matvec(x, norm, [gate, up], hidden, Epilogue.GATE, activation=activation):
            self.linear(hidden, down, out, add=True)
        else:
            results = self._feed_forward_gemms(x, norm, gate, up, down, activation)
            self._epilogue(results, out, add=True)

    def top_logits(self, logits: Tensor, top_k: int) -> list[TopLogits]:
        if top_k <= TOPK_CAPACITY // 2:
            top_logits = self._top_logits_on_device(logits, top_k)
            if top_logits is not None:
                return top_logits
        return [top_logits_of(row, top_k) for row in self._backend.to_host(logits)]

    def _top_logits_on_device(self, logits: Tensor, top_k: int) -> list[TopLogits] | None:
        """Returns None if a row has more candidates than a list holds, as many ties can cause."""
        num_rows, vocab_size = logits.shape
        self._launcher.launch(
            TOPK_LOGITS,
            (num_rows, 1, 1),
            logits=logits,
            lists=self._topk_lists,
            vocab_size=vocab_size,
            top_k=top_k,
        )
        self._backend.compute.download(self._topk_lists.rows(0, num_rows), self._host_topk_lists)
        self._backend.compute.sync()

        lists = self._host_topk_lists[:num_rows]
        if lists["count"].max() > TOPK_CAPACITY:
            return None
        return [
            TopLogits(token_ids[:count].copy(), values[:count].copy(), logsumexp)
            for count, logsumexp, token_ids, values in lists.tolist()
        ]

    def _project(self, x: Tensor, norm: Tensor | None, layers: Sequence[Linear]) -> GemmResults:
        """Norms x and projects it. The results stay in the workspace, for the next kernel."""
        if self._try_matvec(x, norm, layers, self._workspace.accumulators, Epilogue.STORE):
            return self._matvec_results(layers)
        self._gemm.load(x, norm)
        return self._gemm.multiply(layers, x.shape[0])

    def _try_matvec(
        self,
        x: Tensor,
        norm: Tensor | None,
        layers: Sequence[Linear],
        out: Tensor,
        epilogue: Epilogue,
        rope: bytes | None = None,
        rope_heads: RopeHeads | None = None,
        activation: Activation = SWIGLU,
    ) -> bool:
        """Launches matvec and returns True, if x is one row that fits in shared memory."""
        if x.shape[0] != 1:
            return False
        kernel = matvec_kernel(
            self._limits,
            formats_of(layers),
            columns_of(layers),
            epilogue,
            norm=norm is not None,
            activation=activation,
            rope_heads=rope_heads,
        )
        if kernel is None:
            return False
        matvec = MATVEC.pack(
            matrices=pack_matrices(*layers),
            rope=rope,
            x=x,
            norm_weight=norm,
            out=out,
            eps=self._dims.eps,
        )
        if any(layer.core_rows for layer in layers):
            assert self._handoff
            scratch = self._workspace.f16_inputs  # Only a GEMM needs it.
            self._handoff.split_matvec(
                kernel, matvec, layers, x=x, norm=norm, eps=self._dims.eps, scratch=scratch
            )
        else:
            self._launcher.launch(kernel, (self._limits.multiprocessors, 1, 1), matvec=matvec)
        return True

    def _matvec_results(self, layers: Sequence[Linear]) -> GemmResults:
        """Describes the row that matvec has stored at the start of the accumulators."""
        return final_results(layers, self._workspace.accumulators, num_tokens=1, stride=0)

    def _hidden_row(self, gate: Linear) -> Tensor:
        """Returns scratch for one row of a feed-forward layer's hidden values."""
        return self._workspace.accumulators.view(0, (1, gate.weight.shape[0]), Type.F32)

    def _feed_forward_gemms(
        self,
        x: Tensor,
        norm: Tensor | None,
        gate: Linear,
        up: Linear,
        down: Linear,
        activation: Activation,
    ) -> GemmResults:
        """Queues what `feed_forward` adds, up to the epilogue."""
        num_tokens = x.shape[0]
        self._gemm.load(x, norm)
        gate_up = self._gemm.multiply([gate, up], num_tokens)
        self._gemm.load_activated(gate_up, num_tokens, gate.weight.shape[0], activation)
        return self._gemm.multiply([down], num_tokens)

    def _epilogue(
        self, results: GemmResults, out: Tensor, *, add: bool, token_factors: Tensor | None = None
    ) -> None:
        """Finishes one matrix's results, times any factors, and stores them or adds them to out."""
        kernel = ADD_EPILOGUE if add else STORE_EPILOGUE
        num_tokens, outputs = out.shape
        grid = (ceil_div(outputs, THREAD_VALUES * kernel.threads), num_tokens, 1)
        self._launcher.launch(kernel, grid, results=results, out=out, token_factors=token_factors)
