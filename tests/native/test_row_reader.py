"""The row reader gives a file's bytes, however its jobs follow each other."""

import os
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.open_file import FileChangedError, OpenFile
from ntx_gds.native.row_reader import RowReader

ROW_BYTES = 90
DATA = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "rows"
    DATA.tofile(path)
    with closing(OpenFile(path)) as opened:
        yield opened


@pytest.fixture
def reader(file):
    with closing(RowReader(file, ROW_BYTES)) as opened:
        yield opened


def test_jobs_of_any_size_may_replace_each_other(file, reader):
    rng = np.random.default_rng(1)
    os.fsync(file.descriptor)
    for _ in range(100):
        if rng.random() < 0.2:
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        offsets = rng.integers(len(DATA) - ROW_BYTES + 1, size=rng.choice([0, 1, 16, 64, 65, 2000]))
        reader.start(offsets)
        if rng.random() < 0.6:
            assert np.array_equal(reader.wait(), DATA[offsets[:, None] + np.arange(ROW_BYTES)])


@pytest.mark.parametrize("num_rows", [1, 500])
def test_a_failed_read_is_reported_and_the_next_job_runs(reader, num_rows):
    for bad_offset, reason in [(len(DATA) - 1, "it ended early"), (-2, "Invalid argument")]:
        reader.start(np.array([0] * (num_rows - 1) + [bad_offset]))
        with pytest.raises(NtxError, match=f"rows failed: {reason}. Check the drive"):
            reader.wait()
    reader.start(np.array([5]))
    assert np.array_equal(reader.wait()[0], DATA[5 : 5 + ROW_BYTES])


def test_a_file_that_shrinks_has_changed(file, reader):
    os.truncate(file.path, 1000)
    reader.start(np.array([0, 5000]))
    with pytest.raises(FileChangedError):
        reader.wait()
