"""The planner and the drafters share these sizes of draft trees."""

from typing import NamedTuple

from ntx_gds.backend.ops.core import LOGIT_ROWS

DEFAULT_TREE_NODES = 256  # This is the default size of a tree that a draft model grows.


class TreeShape(NamedTuple):
    """Says how a drafter grows its trees.

    Attributes:
        levels: The greatest depth.
        temperature: It turns the draft's logits into the odds that the target agrees. It is lower
            for a draft that is closer to the target.
    """

    levels: int
    temperature: float

    def depth_and_width(self, nodes: int) -> tuple[int, int]:
        """Returns the depth of a tree of that size, and how many nodes are expanded at each level.

        Their product is at most `nodes`.
        """
        depth = min(self.levels, nodes - 1)
        width = min(max(1, nodes // self.levels), LOGIT_ROWS)
        return depth, width


DRAFT_MODEL_TREE = TreeShape(levels=16, temperature=0.6)  # This is for a separate draft model.
SELF_DRAFT_TREE = TreeShape(
    levels=32, temperature=0.25
)  # This is for a model that drafts for itself.
