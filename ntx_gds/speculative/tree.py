"""The continuations that drafters propose for one sequence, merged by token."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

Source = Literal["lookup", "model"]


@dataclass(eq=False)
class Node:
    """The root is the last token of the text, which the model has yet to read."""

    token: int
    parent: "Node | None" = None
    depth: int = 0
    path_prob: float = 1.0  # that the text goes through here; never above the parent's
    children: dict[int, "Node"] = field(default_factory=dict)
    draft_probs: dict[Source, dict[int, float]] = field(
        default_factory=dict
    )  # each drafter's odds for the next token

    def child(self, token: int, chance: float) -> "Node":
        """Made if it is new. Where drafters agree, the higher chance stands."""
        if (node := self.children.get(token)) is None:
            node = self.children[token] = Node(token, self, self.depth + 1, 0.0)
        node.path_prob = max(node.path_prob, min(chance, self.path_prob))
        return node

    def path(self) -> list[int]:
        """The tokens after the root, down to this one."""
        return [*self.parent.path(), self.token] if self.parent else []

    def best_first(self) -> Iterator["Node"]:
        """This node, then those below it by falling chance. Any leading part is a tree."""
        order = count()
        heap = [(-self.path_prob, next(order), self)]
        while heap:
            node = heapq.heappop(heap)[2]
            yield node
            for child in node.children.values():
                heapq.heappush(heap, (-child.path_prob, next(order), child))
