"""Joins a branch to the residual stream."""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import Rows
from ntx_gds.models.blocks.base import Block, Branch, BranchIO, ForwardContext, Weights
from ntx_gds.models.tensor_map import Claimed, TensorMap


class Residual(Block):
    """Computes x += branch(rms_norm(x) * norm).

    The branch reads the stream and adds to it in place, so its ops can fuse both the norm and the
    sum. A subclass that joins them in another way overrides `read` and `write`.

    Args:
        norm: The name of the norm before the branch, if there is one.
        claimed: A subclass's own tensors.
    """

    def __init__(
        self, tensors: TensorMap, norm: str | None, branch: Branch, claimed: Claimed | None = None
    ) -> None:
        self._norm_name = f"{norm}.weight" if norm else None
        self._branch = branch
        self.claimed = dict(claimed or {})
        if norm:
            self.claimed |= tensors.norm(norm)
        self.include(branch)
        self.unit = tensors.unit(branch.unit_name, self.claimed)

    def run(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        io = self.read(weights, ctx, chunks)
        self._branch.run(weights, ctx, chunks, io)
        self.write(weights, ctx, chunks, io)

    def read(self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> BranchIO:
        """Queues what comes before the branch. It must leave the residual stream as it is."""
        norm = weights[self._norm_name] if self._norm_name else None
        return BranchIO(x=ctx.x, norm=norm, out=ctx.x)

    def write(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        """Queues what comes after the branch. Here that is nothing, as it has added in place."""
