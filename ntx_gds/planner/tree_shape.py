"""The planner and the drafters share these sizes of draft trees."""

from typing import NamedTuple

from ntx_gds.backend.ops.core import LOGIT_ROWS


class TreeShape(NamedTuple):
    levels: int
    temperature: float  # turns logits into odds of agreeing with the target: lower for a draft that is closer to it

    def shape(self, nodes: int) -> tuple[int, int]:
        """The levels, and the nodes run at each, for a tree of this size. Their product is at most `nodes`."""
        return min(self.levels, nodes - 1), min(max(1, nodes // self.levels), LOGIT_ROWS)


SEPARATE, SELF = TreeShape(16, 0.6), TreeShape(32, 0.25)

MODEL_NODES = 256
