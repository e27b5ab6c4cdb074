"""Implements `NgramOps` as kernel launches."""

from collections.abc import Iterator

from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.cuda.launch.ngram import (
    channel_blocks,
    ngram_commit_kernel,
    ngram_conv_kernel,
    ngram_gate_kernel,
    ngram_save_kernel,
)
from ntx_gds.backend.cuda.ops.core import CudaOps, check_size
from ntx_gds.backend.cuda.ops.gemm import gemm_needs
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.ngram import MIN_SCORE, NgramDims, NgramNorms, NgramOps
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.tensor import Tensor

_MAX_HISTORY = 32  # A thread holds the history of its channels in registers.


class CudaNgramOps(CudaOps, NgramOps):
    """Adds the gate and the convolution of an n-gram embedding."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        for ngram in dims.all_extras(NgramDims):
            check_size("n-gram embedding", ngram.embedding_dim, multiple_of=32, at_most=1 << 16)
            check_size("n-gram convolution's reach", ngram.history, at_most=_MAX_HISTORY)
            yield gemm_needs(max_rows, ngram.embedding_dim, ngram.channels)

    def add_gated_values(
        self, dims: NgramDims, keys: Tensor, values: Tensor, norms: NgramNorms, x: Tensor
    ) -> None:
        self._launcher.launch(
            ngram_gate_kernel(dims),
            (x.shape[0], dims.n_streams, 1),
            x=x,
            keys=keys,
            values=values,
            key_norm=norms.key,
            query_norm=norms.query,
            conv_norm=norms.conv,
            eps=self._dims.eps,
            min_score=MIN_SCORE,
        )

    def add_dilated_conv(
        self,
        dims: NgramDims,
        inputs: Tensor,
        weight: Tensor,
        rows: Rows,
        state: StateBuffers,
        x: Tensor,
    ) -> None:
        for kernel in (ngram_conv_kernel(dims, weight.type), ngram_save_kernel(dims)):
            self._launcher.launch(
                kernel,
                (rows.size, channel_blocks(dims), 1),
                inputs=inputs,
                weight=weight,
                x=x,
                states=state.states,
                records=state.records,
                slots=rows.states,
                sequences=rows.sequences,
                positions=rows.positions,
                visible=rows.visible,
                tree_mask=rows.tree_mask,
                mask_words=rows.tree_mask.shape[1],
            )

    def commit_ngram(self, dims: NgramDims, state: StateBuffers, slot: int, path: Tensor) -> None:
        self._launcher.launch(
            ngram_commit_kernel(dims),
            (channel_blocks(dims), 1, 1),
            history=state.states.rows(slot, 1),
            records=state.records,
            path=path,
            path_length=path.shape[0],
        )
