"""A capacity says how many tokens, sequences and rows a model runner is sized for."""

from dataclasses import dataclass

from ntx_gds.backend.ops.core import FEW_ROWS, PAGE_SIZE
from ntx_gds.kvcache.pages import max_window_pages
from ntx_gds.sizes import ceil_div


@dataclass(frozen=True)
class Capacity:
    """Sets the most that a runner must hold at once.

    Attributes:
        context: The tokens of one sequence.
        sequences: The sequences in one pass.
        tree_nodes: The nodes of a draft tree.
        shared_pages: The KV pages of all sequences together. None gives each a whole context.
        prefill_rows: The token budget of a pass. If it is below the context, it is a multiple of
            the backend's `chunk_rows`. None lets a pass take every sequence's whole context.
        kv_in_ram: The KV cache stays in RAM, and crosses PCIe in every pass.
        is_draft: It is for a separate draft model, which keeps its KV in its target's pages. Its
            passes are short, so it needs no scratch in a VRAM pool either.
        windows: The sliding window of each page group from 1 on. `make_plan` fills them in.
    """

    context: int = 4096
    sequences: int = 1
    tree_nodes: int = 0
    shared_pages: int | None = None
    prefill_rows: int | None = None
    kv_in_ram: bool = False
    is_draft: bool = False
    windows: tuple[int, ...] = ()

    @property
    def num_groups(self) -> int:
        return 1 + len(self.windows)

    @property
    def pages_per_sequence(self) -> int:
        """Returns the length of a sequence's page table, in each page group."""
        return ceil_div(self.context + self.tree_nodes, PAGE_SIZE)

    @property
    def pages(self) -> int:
        """Returns the size of the KV cache, in pages."""
        if self.is_draft:
            return 0
        if self.shared_pages is None:
            return self.sequences * self.pages_per_sequence * self.num_groups
        # A shared cache must hold any one sequence, and the pages from which the end of its cached
        # prefix is copied.
        longest_pages = self.pages_held(self.context + self.tree_nodes, self.rows)
        return max(self.shared_pages, longest_pages + self.num_groups)

    @property
    def rows(self) -> int:
        """Returns the number of rows in the largest pass."""
        if self.is_draft:
            return FEW_ROWS
        if self.prefill_rows is None:
            return self.sequences * (self.context + self.tree_nodes)
        other_decode_rows = self.sequences - 1
        return self._max_prompt_rows + self.tree_nodes + other_decode_rows

    @property
    def token_budget(self) -> int:
        """Returns the number of rows that the prompts of one pass share."""
        if self.prefill_rows is None:
            return self.sequences * self.context
        return self.prefill_rows or self.context

    def pages_held(self, num_tokens: int, num_rows: int) -> int:
        """Returns the most pages that a sequence of so many tokens holds, in such passes."""
        num_pages = ceil_div(num_tokens, PAGE_SIZE)
        window_pages = min(max_window_pages(self.windows, num_rows), num_pages)
        return num_pages + len(self.windows) * window_pages

    def next_pass_rows(self, num_tokens: int) -> int:
        """Returns how many of a lone prompt's remaining tokens its next pass takes.

        A pass of up to FEW_ROWS rounds differently from a longer one. So such an end joins the pass
        before it, and the budget cannot change a logit.
        """
        if not self.prefill_rows or num_tokens <= self._max_prompt_rows:
            return num_tokens
        return self.prefill_rows

    @property
    def _max_prompt_rows(self) -> int:
        if not self.prefill_rows:
            return self.context
        if self.prefill_rows >= self.context:
            return self.prefill_rows
        return self.prefill_rows + FEW_ROWS
