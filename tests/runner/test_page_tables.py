"""The overlapping page tables give each row the pages that it reads, in every group."""

import random

import numpy as np
import pytest

from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.page_tables import PageTables

WINDOWS = (8, 128, 8, 1024)


def sequence_at(pool, length):
    sequence = CachedSequence(length=length, token_ids=[0] * length)
    pool.resize(sequence, length)
    pool.slide_windows(sequence)
    return sequence


@pytest.mark.parametrize("seed", range(20))
def test_each_row_finds_its_slots_and_the_pages_of_its_windows(seed):
    rng = random.Random(seed)
    pool = PagePool(8000, windows=WINDOWS)
    batch = Batch()
    keys = []
    for index in range(rng.randint(1, 4)):
        sequence = sequence_at(pool, rng.choice([0, 15, 1024, rng.randrange(5000)]))
        start = sequence.length
        batch.append(pool, sequence, [0] * rng.choice([1, 1, 17, 700]))
        num_nodes = rng.choice([0, 40])
        batch.grow_tree(pool, sequence, [0] * num_nodes, range(-1, num_nodes - 1))
        keys += [(index, key) for key in range(start, sequence.length + num_nodes)]

    tables = PageTables(batch, max_pages=400, windows=WINDOWS)
    words = np.full(len(batch.sequences) * tables.pitch, -2, np.int32)
    words = words[: tables.write(words)]
    slots = tables.window_slots(words, [index for index, _ in keys])

    for row, (index, key) in enumerate(keys):
        sequence = batch.sequences[index]
        for group, table in enumerate(pool.page_tables(sequence)):
            first = max(key - WINDOWS[group - 1], 0) // 16 if group else 0
            start = index * tables.pitch + group * tables.window_stride
            pages = slice(first, key // 16 + 1)
            assert words[start:][pages].tolist() == list(table[pages])
            if group:
                assert slots[group - 1, row] == sequence.kv_slot(key, group)


def test_decode_steps_share_one_layout_and_upload_only_the_windows():
    pool = PagePool(20_000, windows=WINDOWS)
    sequence = sequence_at(pool, 60_000)
    layouts = set()
    for _ in range(40):
        batch = Batch()
        batch.append(pool, sequence, [0])
        tables = PageTables(batch, max_pages=10_000, windows=WINDOWS)
        layouts.add((tables.pitch, tables.window_stride))
        num_words = tables.write(np.empty(tables.pitch, np.int32))
        assert num_words == len(sequence.pages) + len(WINDOWS) * 96
    assert len(layouts) == 1
