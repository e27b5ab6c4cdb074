"""Joins branches to the residual stream through a norm on their output, as Gemma does.

A branch adds to its output, so that must start as zeros. `RowwiseOps` keep it so between blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.rowwise import PostNorm, RowwiseOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Branch, BranchIO, ForwardContext, Weights
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.blocks.scratch import BlockScratch, ScratchDims
from ntx_gds.models.tensor_map import Claimed, TensorMap


class NormedBranch(NamedTuple):
    """A branch between two RMS norms, which are given by their names."""

    pre_norm: str
    branch: Branch
    post_norm: str


class PostNormResidual(Residual):
    """Computes x = (x + post_norm(branch(pre_norm(x)))) * stream_scale.

    Args:
        stream_scale: The name of a scalar that the file may have. Without one, the factor is 1.
        claimed: A subclass's own tensors.
    """

    _num_branches = 1

    def __init__(
        self,
        tensors: TensorMap,
        normed: NormedBranch,
        *,
        stream_scale: str | None = None,
        claimed: Claimed | None = None,
    ) -> None:
        self._post_norm_name = f"{normed.post_norm}.weight"
        self._scale_name = f"{stream_scale}.weight" if stream_scale else None
        self.scratch_dims = ScratchDims(branch_out_dim=self._num_branches * tensors.n_embd)
        own_tensors = tensors.norm(normed.post_norm) | (claimed or {})
        if self._scale_name:
            own_tensors |= tensors.floats(self._scale_name, 1, optional=True)
        super().__init__(tensors, normed.pre_norm, normed.branch, own_tensors)

    def read(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> BranchIO:
        output, *_ = branch_outputs(ctx.scratch, n_embd=ctx.x.shape[1])
        return super().read(weights, ctx, chunks)._replace(out=output)

    def write(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        norm = PostNorm(weights[self._post_norm_name], stream_scale=self._stream_scale(weights))
        _add_normed(ctx, chunks, [io.out], norm)

    def _stream_scale(self, weights: Weights) -> Tensor | None:
        return weights.get(self._scale_name) if self._scale_name else None


class ParallelResidual(PostNormResidual):
    """Runs two branches on the same stream, and norms the sum of their normed outputs.

    It computes x = (x + sum_norm(first(x) + second(x))) * stream_scale. Only `first` may be a MoE.
    """

    _num_branches = 2

    def __init__(
        self,
        tensors: TensorMap,
        first: NormedBranch,
        second: NormedBranch,
        sum_norm: str,
        *,
        stream_scale: str | None = None,
    ) -> None:
        assert not second.branch.moe
        self._second = second
        self._sum_norm_name = f"{sum_norm}.weight"
        claimed = tensors.norm(second.pre_norm) | second.branch.claimed
        claimed |= tensors.norm(second.post_norm) | tensors.norm(sum_norm)
        super().__init__(tensors, first, stream_scale=stream_scale, claimed=claimed)
        self.include(second.branch)

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        _, output = branch_outputs(ctx.scratch, n_embd=ctx.x.shape[1])
        io = BranchIO(ctx.x, weights[f"{self._second.pre_norm}.weight"], output)
        self._second.branch.run(weights, ctx, chunks, io)
        super().run(weights, ctx, chunks)

    def write(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        first_norm = weights[self._post_norm_name]
        second_norm = weights[f"{self._second.post_norm}.weight"]
        norm = PostNorm(
            weight=weights[self._sum_norm_name],
            branch_weights=(first_norm, second_norm),
            stream_scale=self._stream_scale(weights),
        )
        _add_normed(ctx, chunks, branch_outputs(ctx.scratch, n_embd=ctx.x.shape[1]), norm)


def branch_outputs(scratch: BlockScratch, n_embd: int) -> list[Tensor]:
    """Returns a float32 [row, n_embd] for each parallel branch that the scratch has room for."""
    max_rows, row_dim = scratch.branch_out.shape
    num_branches = row_dim // n_embd
    stacked = scratch.branch_out.view(0, (num_branches * max_rows, n_embd), Type.F32)
    return [stacked.rows(branch * max_rows, max_rows) for branch in range(num_branches)]


def _add_normed(
    ctx: ForwardContext, chunks: Sequence[Rows], outputs: Sequence[Tensor], norm: PostNorm
) -> None:
    for rows in chunks:
        chunk_outputs = [rows.of(output) for output in outputs]
        ctx.ops_as(RowwiseOps).add_normed(chunk_outputs, norm, rows.of(ctx.x))
