"""How much an engine is sized for."""

from dataclasses import dataclass

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.sizes import ceil_div


@dataclass(frozen=True)
class Capacity:
    """The most that the engine must hold at once."""

    context: int = 4096  # tokens of a sequence
    sequences: int = 1
    tree_nodes: int = 0  # of a sequence
    shared_pages: int | None = (
        None  # of KV for all sequences together. None gives each a whole context
    )
    prefill_rows: int | None = (
        None  # that one pass reads, if that is more than a context. None is all contexts
    )
    kv_in_ram: bool = False  # then it crosses PCIe in every pass

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context + self.tree_nodes, PAGE_SIZE)

    @property
    def pages(self) -> int:
        """A shared cache holds any one sequence, and the page that its prefix's tail is copied from."""
        if self.shared_pages is None:
            return self.sequences * self.pages_per_sequence
        return max(self.shared_pages, self.pages_per_sequence + 1)

    @property
    def rows(self) -> int:
        if self.prefill_rows is None:
            return self.sequences * (self.context + self.tree_nodes)
        return max(self.prefill_rows, self.context) + self.tree_nodes + self.sequences - 1
