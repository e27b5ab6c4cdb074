"""Packs the caches that a model's blocks declare into pages of one size. It is pure arithmetic.

A page has the entries of PAGE_SIZE tokens in each cache of one *page group*, one cache after
another. Group 0 has the caches that keep every token. Sliding-window caches form further groups, as
many as they fill, so that their pages can be freed while group 0's stay. All groups draw on the
same pool of pages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE, kv_entry_bytes
from ntx_gds.models.blocks.caches import CacheSpec
from ntx_gds.models.decoder import Decoder
from ntx_gds.sizes import ceil_div, round_up

_MAX_PADDING = 1 / 32  # A page may grow by this share, so that window groups need fewer pages.
_GROUPS_IF_ALL_SLIDE = 4  # More would save little, and each group costs the host some time.


class CachePlace(NamedTuple):
    """Says where one cache's entries lie in each page of its group."""

    group: int
    offset: int
    entry_bytes: int
    ratio: int = 1  # An entry stands for so many tokens.

    @property
    def entries_per_page(self) -> int:
        """Every page has room for an entry, even if only some pages end a long pool."""
        return ceil_div(PAGE_SIZE, self.ratio)

    @property
    def nbytes(self) -> int:
        return self.entries_per_page * self.entry_bytes

    def entry_of(self, slot: int) -> tuple[int, int]:
        """Returns a KV slot's page, and the index of its entry within that page."""
        page, slot_in_page = divmod(slot, PAGE_SIZE)
        return page, slot_in_page // self.ratio

    def part_of(self, page: Array) -> Array:
        return page[self.offset : self.offset + self.nbytes]


class KVLayout:
    """Gives each of the `stored` caches a place, and then each of the `unstored` ones in group 0.

    Both map a cache to the size of its entries. Without `group_windows`, there is only group 0.
    The unstored caches are a drafter's, which the disk cache leaves out.

    Attributes:
        places: Has the place of every cache. `stored_places` has those of the model's own.
        page_bytes: The size of a page.
        windows: The window of each group from 1 on.
        stored_page_bytes: The size of what `join` returns for all groups.
        stored_context_bytes: The size of what it returns for group 0 alone.
    """

    def __init__(
        self,
        stored: dict[CacheSpec, int],
        unstored: dict[CacheSpec, int] | None = None,
        *,
        group_windows: bool = True,
    ) -> None:
        self.places: dict[CacheSpec, CachePlace] = {}
        self.windows: list[int] = []
        self._used_bytes = [0]  # of each group's page
        entry_bytes = stored | (unstored or {})
        windowed = [spec for spec in stored if spec.window and group_windows]
        if len(windowed) == len(stored):  # The prefix cache needs a group 0, so some keep all.
            windowed = windowed[ceil_div(len(windowed), _GROUPS_IF_ALL_SLIDE) :]

        for spec in entry_bytes:
            if spec not in windowed:
                self._place(spec, entry_bytes[spec], group=0)
        windowed.sort(key=entry_bytes.__getitem__, reverse=True)  # Small ones then fill the gaps.
        self.page_bytes = self._used_bytes[0]
        if windowed:
            self.page_bytes = _page_for(self.page_bytes, PAGE_SIZE * entry_bytes[windowed[0]])
        for spec in windowed:
            group = self._group_with_room(spec.window, PAGE_SIZE * entry_bytes[spec])
            self._place(spec, entry_bytes[spec], group)

        self.stored_places = {spec: self.places[spec] for spec in stored}
        self.stored_page_bytes = sum(place.nbytes for place in self.stored_places.values())
        self.stored_context_bytes = sum(place.nbytes for place in self._stored_in(num_groups=1))

    def join(self, pages: Sequence[Array]) -> Array:
        """Converts a page of each group, or of group 0 alone, to the stored format.

        That has each of their caches, in the model's order.
        """
        places = self._stored_in(len(pages))
        return np.concatenate([place.part_of(pages[place.group]) for place in places])

    def split(self, stored: Array) -> list[Array]:
        """Converts what `join` has returned back to pages. Other bytes are zero."""
        num_groups = len(self._used_bytes) if stored.nbytes == self.stored_page_bytes else 1
        pages = [np.zeros(self.page_bytes, np.uint8) for _ in range(num_groups)]
        start = 0
        for place in self._stored_in(num_groups):
            place.part_of(pages[place.group])[:] = stored[start : start + place.nbytes]
            start += place.nbytes
        return pages

    def _stored_in(self, num_groups: int) -> list[CachePlace]:
        return [place for place in self.stored_places.values() if place.group < num_groups]

    def _place(self, spec: CacheSpec, entry_bytes: int, group: int) -> None:
        place = CachePlace(group, self._used_bytes[group], entry_bytes, spec.ratio)
        self.places[spec] = place
        self._used_bytes[group] += place.nbytes

    def _group_with_room(self, window: int, nbytes: int) -> int:
        """Returns the first group of that window whose page has room, or else a new one."""
        for group, group_window in enumerate(self.windows, start=1):
            if group_window == window and self._used_bytes[group] + nbytes <= self.page_bytes:
                return group
        self.windows.append(window)
        self._used_bytes.append(0)
        return len(self.windows)


def _page_for(group_0_bytes: int, largest_part_bytes: int) -> int:
    """Returns the size of a page, given the largest part that a window group must hold."""
    padded_bytes = round_up(group_0_bytes, largest_part_bytes)
    if padded_bytes <= (1 + _MAX_PADDING) * group_0_bytes:
        return padded_bytes
    return max(group_0_bytes, largest_part_bytes)


def entry_sizes(model: Decoder) -> dict[CacheSpec, int]:
    """Maps each of the model's caches to the size of its entries."""
    return {
        spec: kv_entry_bytes(spec.values, spec.stored_as(model.dims.kv_type))
        for spec in model.caches
    }
