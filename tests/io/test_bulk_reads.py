"""A host reader batches small ranges, and still reads each whole or fails."""

import os
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.errors import NtxError
from ntx_gds.io import reader as reader_module
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import ALIGNMENT, HostReader
from ntx_gds.modelfile.open_file import OpenFile
from ntx_gds.report import Reporter

FILE_BYTES = 40 * ALIGNMENT - 100
SPANS = [(0, 1), (2, 2), (3, 1), (5, 9), (20, 3), (30, 1), (38, 2)]  # in blocks: (first, count)


@pytest.fixture
def bulk(tmp_path, monkeypatch):
    """Yields a reader of two files, and ranges of both."""
    monkeypatch.setattr(reader_module, "_BATCH_BYTES", 6 * ALIGNMENT)
    rng = np.random.default_rng(0)
    paths = [tmp_path / "first", tmp_path / "second"]
    ranges = []
    for path in paths:
        path.write_bytes(rng.bytes(FILE_BYTES))
        for first, count in SPANS:
            nbytes = min(count * ALIGNMENT, FILE_BYTES - first * ALIGNMENT)
            ranges.append((path, first * ALIGNMENT, nbytes, host_array(count * ALIGNMENT)))
    files = {path: OpenFile(path) for path in paths}
    with closing(HostReader(files, "buffered", Reporter())) as reader:
        yield reader, ranges


def test_every_range_lands(bulk):
    reader, ranges = bulk
    sizes = list(reader.read_in_bulk(ranges))
    assert len(sizes) == 6
    assert sum(sizes) == sum(nbytes for _, _, nbytes, _ in ranges)
    for path, offset, nbytes, out in ranges:
        assert out[:nbytes].tobytes() == path.read_bytes()[offset : offset + nbytes]


def test_a_short_read_within_a_batch_fails(bulk, monkeypatch):
    reader, ranges = bulk
    preadv = os.preadv

    def skip_one(descriptor, buffers, offset):
        return 0 if offset == 2 * ALIGNMENT else preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", skip_one)
    with pytest.raises(NtxError, match="first failed: got"):
        list(reader.read_in_bulk(ranges))
