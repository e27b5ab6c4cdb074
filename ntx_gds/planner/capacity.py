"""A capacity says how many tokens, sequences and rows a model runner is sized for."""

from dataclasses import dataclass

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.sizes import ceil_div


@dataclass(frozen=True)
class Capacity:
    """Sets the most that a runner must hold at once.

    Attributes:
        context: The tokens of one sequence.
        sequences: The sequences in one pass.
        tree_nodes: The nodes of a draft tree.
        shared_pages: The KV pages of all sequences together. None gives each a whole context.
        prefill_rows: The prompt tokens in one pass. A pass can always take one whole context, and
            None lets it take every sequence's.
        kv_in_ram: The KV cache stays in RAM, and crosses PCIe in every pass.
    """

    context: int = 4096
    sequences: int = 1
    tree_nodes: int = 0
    shared_pages: int | None = None
    prefill_rows: int | None = None
    kv_in_ram: bool = False

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context + self.tree_nodes, PAGE_SIZE)

    @property
    def pages(self) -> int:
        """Returns the size of the KV cache, in pages."""
        if self.shared_pages is None:
            return self.sequences * self.pages_per_sequence
        # A shared cache must hold any one sequence, and the page from which the end of its cached
        # prefix is copied.
        return max(self.shared_pages, self.pages_per_sequence + 1)

    @property
    def rows(self) -> int:
        """Returns the number of rows in the largest pass."""
        if self.prefill_rows is None:
            return self.sequences * (self.context + self.tree_nodes)
        other_decode_rows = self.sequences - 1
        return max(self.prefill_rows, self.context) + self.tree_nodes + other_decode_rows
