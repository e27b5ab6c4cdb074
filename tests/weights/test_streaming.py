"""Wherever the weights are and however they are read, the logits are the same bits."""

import errno
import fcntl
import os
import shutil
import subprocess

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.cpu.core import as_bytes
from ntx_gds.errors import NtxError
from ntx_gds.weights import split as cuts
from ntx_gds.weights.ring import Ring
from tests.support.backends import GPU, half, load, make_backend, one_slot, random_tokens, run
from tests.support.deferred import DeferredBackend, DeferredEvent
from tests.support.dense_models import mixed
from tests.support.recorder import Recorder
from tests.support.tiny import write_tiny

PASSES = random_tokens(20), [5], [6], [7]


@pytest.fixture(scope="module")
def expected(tiny):
    with load(tiny) as runner:
        return run(runner, *PASSES)


@pytest.fixture
def poisoned_slots(monkeypatch):
    release = Ring.release

    def poison_and_release(ring):
        memory = ring._filled[0][0].memory
        ring._backend.compute.run(lambda: as_bytes(memory).fill(0xFF))
        return release(ring)

    monkeypatch.setattr(Ring, "release", poison_and_release)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_every_placement_and_read_path(larger, backend):
    passes = (random_tokens(600), random_tokens(100), *PASSES) if backend == "gpu" else PASSES[:2]
    with load(larger, backend, context=1024) as runner:
        resident = run(runner, *passes)
    for ram, io, tiers in [
        (None, "auto", {"ram"}),
        (0, "direct", {"disk"}),
        (15 << 20, "buffered", {"ram", "disk"}),
    ]:
        with load(larger, backend, room=half, ram=ram, io=io, context=1024) as runner:
            assert np.array_equal(run(runner, *passes), resident)
            assert {
                tier for tier, nbytes in runner.weights.traffic.streamed_bytes.items() if nbytes
            } == tiers
            assert runner.backend.used_bytes() <= runner.plan.vram_budget


def nearly_all(model):
    return model.head.nbytes + sum(unit.nbytes for unit in model.units) * 7 // 8


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_cut_units_stream_less_and_give_the_same_logits(tmp_path, monkeypatch, backend):
    def streamed(ram):
        with load(path, backend, room=nearly_all, ram=ram) as runner:
            assert np.array_equal(run(runner, *PASSES[:3]), resident)
            assert runner.backend.used_bytes() <= runner.plan.vram_budget
            return runner.plan.placement.bytes_in["ram"] + runner.plan.placement.bytes_in["disk"]

    monkeypatch.setattr(CpuBackend, "granule", 2 << 20)  # a GPU's
    path = write_tiny(tmp_path / "wide.gguf", layers=12, n_embd=256, n_ff=4096, types=Type.F32)
    with load(path, backend) as runner:
        resident = run(runner, *PASSES[:3])
    whole = {ram: streamed(ram) for ram in (None, 0, 26 << 20)}
    monkeypatch.setattr(cuts, "MIN_PART_BYTES", 0)
    for ram, nbytes in whole.items():
        assert streamed(ram) < nbytes


@pytest.mark.parametrize("seed", range(4))
def test_fences_hold_for_cut_units(tiny, expected, poisoned_slots, monkeypatch, seed):
    monkeypatch.setattr(cuts, "MIN_PART_BYTES", 0)
    with load(tiny, DeferredBackend(seed), room=nearly_all, ram=(None, 0)[seed % 2]) as runner:
        assert runner.plan.placement.part_bytes
        assert np.array_equal(run(runner, *PASSES), expected)


def test_only_passes_that_wait_for_the_link_take_the_faster_upload(tiny):
    backend, taken = make_backend("cpu"), []

    def upload(source, out):
        taken.append(source.nbytes)
        backend.copy.upload(source, out)

    backend.faster_upload = lambda memory, scratch: upload
    with load(tiny, backend, room=half, context=1024) as runner:
        taken.clear()
        run(runner, random_tokens(1000))
        assert not taken
        run(runner, [1])
        assert sum(taken) > runner.plan.placement.bytes_in["ram"] // 2


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_uploads_by_kernel_give_the_same_logits(larger, monkeypatch, pinned):
    with load(larger, "gpu") as runner:
        resident = run(runner, *PASSES)
    backend = make_backend("gpu")
    monkeypatch.setattr("ntx_gds.backend.cuda.upload.KernelUpload.is_faster", lambda *_: True)
    if not pinned:
        backend.pin = lambda memory: False
    with load(larger, backend, room=half) as runner:
        assert np.array_equal(run(runner, *PASSES), resident)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("room", "ram"), [(one_slot, None), (one_slot, 0), (half, 1 << 20)])
def test_fences_hold_with_delayed_work(tiny, expected, poisoned_slots, seed, room, ram):
    with load(tiny, DeferredBackend(seed), room=room, ram=ram) as runner:
        assert runner.plan.placement.slots == 1 or room is half
        assert np.array_equal(run(runner, *PASSES), expected)


@pytest.mark.parametrize("fence", ["loaded", "released", "released-on-the-host"])
def test_a_missing_fence_is_noticed(tiny, expected, poisoned_slots, monkeypatch, fence):
    def survives(seed):
        backend = DeferredBackend(seed)
        if fence == "released-on-the-host":
            monkeypatch.setattr(DeferredEvent, "sync", lambda event: None)
        else:
            (backend.compute if fence == "loaded" else backend.copy).wait = lambda event: None
        with load(
            tiny, backend, room=half, ram=0 if fence == "released-on-the-host" else None
        ) as runner:
            return np.array_equal(run(runner, *PASSES), expected)

    assert not all(map(survives, range(6)))


def test_a_prompt_of_several_chunks_reads_each_weight_once(tiny, monkeypatch):
    monkeypatch.setattr(CpuBackend, "chunk_rows", 16)
    with load(tiny) as runner:
        resident = run(runner, random_tokens(70))
    with load(tiny, DeferredBackend(1), room=one_slot, ram=0) as runner:
        assert np.array_equal(run(runner, random_tokens(70)), resident)
        assert (
            runner.weights.traffic.streamed_bytes["disk"] == runner.plan.placement.bytes_in["disk"]
        )


@pytest.mark.parametrize("layout", [{"alignment": 16}, {"alignment": 64}, {"shards": 3}])
def test_file_layouts(tmp_path, expected, layout):
    with load(
        write_tiny(tmp_path / "m.gguf", layers=8, types=mixed, **layout), room=half, ram=1 << 20
    ) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)


def test_short_reads(tiny, expected, monkeypatch):
    preadv, rng = os.preadv, np.random.default_rng(0)
    monkeypatch.setattr(
        os, "preadv", lambda *args: min(preadv(*args), int(rng.integers(4096, 90_000)))
    )
    assert tiny.stat().st_size % 4096
    with load(tiny, room=half, ram=1 << 20) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)


@pytest.mark.parametrize("call", ["open", "preadv"])
def test_o_direct_refused(tiny, expected, monkeypatch, call):
    real = getattr(os, call)

    def refuse(first, second, *rest):
        if (second if call == "open" else fcntl.fcntl(first, fcntl.F_GETFL)) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(first, second, *rest)

    monkeypatch.setattr(os, call, refuse)
    with load(tiny, room=half, ram=0, reporter=(told := Recorder())) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
        assert runner.io_path == "buffered"
    assert told.text.count("refuses O_DIRECT") == 1


@pytest.mark.parametrize("kind", ["cpu", GPU])
def test_pinning_refused_part_way(larger, kind):
    with load(larger, kind) as runner:
        resident = run(runner, *PASSES[:2])
    backend, pinned = make_backend(kind), []
    pin = backend.pin

    def pin_some(memory):
        pinned.append(memory.nbytes)
        return sum(pinned) < 9 << 20 and pin(memory)

    backend.pin = pin_some
    with load(larger, backend, room=half, reporter=(told := Recorder())) as runner:
        assert np.array_equal(run(runner, *PASSES[:2]), resident)
    assert "refused to pin" in told.text


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_a_file_that_shrinks_stops_the_run(larger, tmp_path, backend):
    shutil.copytree(larger.parent, tmp_path / "copy")
    with load(tmp_path / "copy", backend, room=half, ram=0) as runner:
        run(runner, [1])
        last = max((tmp_path / "copy").iterdir())
        os.truncate(last, last.stat().st_size // 2)
        with pytest.raises(NtxError, match=f"{last.name} changed or shrank"):
            run(runner, [1])


def test_a_read_error_stops_the_run(tiny, monkeypatch):
    def fail(*args):
        raise OSError(errno.EIO, "Input/output error")

    with load(tiny, room=half, ram=0) as runner:
        monkeypatch.setattr(os, "preadv", fail)
        with pytest.raises(NtxError, match="tiny.gguf failed: Input/output error"):
            run(runner, [1])


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_reads_leave_the_page_cache_empty(larger, backend):
    if not shutil.which("fincore"):
        pytest.skip("needs fincore")
    shards = sorted(larger.parent.iterdir())
    for shard in shards:
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def cached():
        return sum(
            map(int, subprocess.check_output(["fincore", "-nb", "-o", "RES", *shards]).split())
        )

    if cached():
        pytest.skip("this file system lives in memory")
    with load(larger, backend, room=half, ram=10 << 20) as runner:
        run(runner, [1], [2])
    assert cached() < 2 << 20
