"""Caches of any sizes and windows are packed into pages of one size."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.models.blocks.caches import CacheSpec

ENTRY_BYTES = st.sampled_from([16, 48, 256, 1152, 2176])
CACHES = st.lists(st.tuples(ENTRY_BYTES, st.sampled_from([0, 0, 8, 128])), min_size=1, max_size=12)


def declare(caches):
    return {CacheSpec(nbytes // 2, window): nbytes for nbytes, window in caches}


@settings(derandomize=True)
@given(CACHES, st.none() | CACHES, st.booleans())
def test_no_two_caches_overlap_and_none_loses_a_token_that_it_reads(stored, extra, group_windows):
    layout = KVLayout(declare(stored), declare(extra or []), group_windows=group_windows)
    windows = [0, *layout.windows]
    writers = np.zeros((len(windows), layout.page_bytes), int)
    for spec, place in layout.places.items():
        assert windows[place.group] in (0, spec.window)
        assert place.offset + place.nbytes <= layout.page_bytes
        place.part_of(writers[place.group])[:] += 1
    assert writers.max() == 1
    assert writers[:, 0].all()  # No group is empty.


@settings(derandomize=True)
@given(CACHES, st.none() | CACHES)
def test_the_stored_format_is_each_cache_in_turn_whatever_the_groups(caches, extra):
    stored = declare(caches)
    layout = KVLayout(stored, declare(extra or []))
    rng = np.random.default_rng(0)
    parts = [rng.integers(256, size=PAGE_SIZE * size, dtype=np.uint8) for size in stored.values()]
    pages = layout.split(np.concatenate(parts))
    for spec, part in zip(stored, parts, strict=True):
        place = layout.places[spec]
        assert np.array_equal(place.part_of(pages[place.group]), part)
    assert np.array_equal(layout.join(pages), np.concatenate(parts))


def test_where_every_layer_has_a_window_only_a_quarter_keep_every_token():
    layout = KVLayout(declare([(4096, 128)] * 32))
    assert layout.windows == [128] * 3
    assert layout.page_bytes == layout.stored_context_bytes == layout.stored_page_bytes / 4
