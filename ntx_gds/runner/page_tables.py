"""Lays out a batch's page tables for their upload, in one row for each sequence.

A row has the whole table of page group 0, and then the last `window_stride` entries of each window
group's table. So entry i of group g lies at g * `window_stride` + i, and an op reads a window group
as an ordinary table that starts further on. No op reads an entry that its window has passed, so it
does not matter that other groups' entries lie there.

    | group 0: all pages                  | group 1: its window | group 2: its window |
"""

from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import pages_of_window
from ntx_gds.planner.buffers import WINDOW_STRIDE_STEP
from ntx_gds.runner.batch import Batch
from ntx_gds.sizes import round_up

_MIN_GROUP_0_PAGES = 3072  # The pitch does not change until a sequence has 49,152 tokens.


class PageTables:
    """Chooses the layout. Its sizes change in large steps, as each needs CUDA graphs of its own.

    Attributes:
        pitch: The number of words in a row.
        window_stride: The number of entries that a row has of each window group.
    """

    def __init__(self, batch: Batch, max_pages: int, windows: Sequence[int]) -> None:
        self._batch = batch
        self._num_windows = len(windows)
        longest = max(len(sequence.pages) for sequence in batch.sequences)
        group_0_pages = _MIN_GROUP_0_PAGES
        while group_0_pages < longest:
            group_0_pages *= 2

        self.window_stride = 0
        if windows:
            num_pages = pages_of_window(windows) + _most_pages_from_first_row(batch)
            self.window_stride = min(round_up(num_pages, WINDOW_STRIDE_STEP), max_pages)
        self.pitch = min(group_0_pages, max_pages) + len(windows) * self.window_stride

    def write(self, out: Array) -> int:
        """Writes the rows to int32 words, and counts those up to the last row's last entry."""
        stride = self.window_stride
        end = 0
        for index, sequence in enumerate(self._batch.sequences):
            start = index * self.pitch
            windows_start = start + len(sequence.pages)
            end = windows_start + self._num_windows * stride
            out[start:windows_start] = sequence.pages
            if self._num_windows:
                num_kept = min(len(sequence.pages), stride)
                kept = np.array([table[-num_kept:] for table in sequence.window_pages])
                out[windows_start:end].reshape(-1, stride)[:, -num_kept:] = kept
        return end

    def window_slots(self, written: Array, sequence_of_row: Sequence[int]) -> Array:
        """Returns the KV slot of each row in each window group, from what `write` has written."""
        batch = self._batch
        entries = []
        slots_in_page = []
        for row, sequence_index in enumerate(sequence_of_row):
            # A row's own key is the last that it sees.
            key = batch.visible[row] + batch.tree_mask[row].bit_length() - 1
            entries.append(sequence_index * self.pitch + key // PAGE_SIZE)
            slots_in_page.append(key % PAGE_SIZE)
        group_starts = np.arange(1, 1 + self._num_windows) * self.window_stride
        slots: Array = written[group_starts[:, None] + entries] * PAGE_SIZE + slots_in_page
        return slots


def _most_pages_from_first_row(batch: Batch) -> int:
    """Counts the pages from a sequence's earliest row to its end, where those are the most."""
    most_pages = 0
    stops = [*batch.starts[1:], len(batch.tokens)]
    for sequence, start, stop in zip(batch.sequences, batch.starts, stops, strict=True):
        first_position = max(min(batch.visible[start:stop]) - 1, 0)
        most_pages = max(most_pages, len(sequence.pages) - first_position // PAGE_SIZE)
    return most_pages
