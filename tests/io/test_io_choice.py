"""Which read path is taken, from cuFile's counters; and the live read itself, where there is a GPU."""

import os
from pathlib import Path

import numpy as np
import pytest

from ntx_gds.errors import NtxError
from ntx_gds.system import probe
from ntx_gds.system.probe_result import ProbeResult, RouteResult
from tests.support.backends import half, load, make_backend, random_tokens, run
from tests.support.recorder import Recorder
from tests.support.tiny import write_tiny


def counted(p2p=0, nvfs=0, posix=0, bytes_match=True):
    return RouteResult(
        None, bytes_match, 1.5, {"n_p2p_reads": p2p, "n_nvfs_reads": nvfs, "n_posix_reads": posix}
    )


@pytest.mark.parametrize(
    ("route", "problem"),
    [
        (counted(p2p=16), None),
        (counted(nvfs=16), None),
        (counted(posix=16), "n_posix_reads 16"),  # as recorded in cuFile's compat mode
        (counted(nvfs=15, posix=1), "no DMA"),
        (counted(), "no DMA"),
        (counted(p2p=16, bytes_match=False), "wrong bytes"),
        (RouteResult(error="The read timed out after 14 s"), "timed out"),
    ],
)
def test_gds_needs_proof(tiny, monkeypatch, route, problem):
    monkeypatch.setattr(
        probe, "live_read", lambda *args, **kwargs: ProbeResult(routes={"gds": route})
    )
    monkeypatch.setattr(probe, "_has_dma_route", lambda pci_bus_id: True)
    told = Recorder()
    assert probe.choose_io("auto", [tiny], 0, "0000:01:00.0", told) == (
        "direct" if problem else "gds"
    )
    if problem:
        assert problem in told.text
        with pytest.raises(NtxError, match=problem):
            probe.choose_io("gds", [tiny], 0, "0000:01:00.0", told)
    else:
        assert probe.choose_io("gds", [tiny], 0, "0000:01:00.0", told) == "gds" and not told.text


@pytest.mark.parametrize(
    ("script", "ending"), [("import os; os.abort()", "crashed"), ("while 1: pass", "timed out")]
)
def test_a_worker_that_dies_keeps_what_it_reported(tiny, tmp_path, monkeypatch, script, ending):
    python = tmp_path / "python"
    lines = """print('{"ram_gb_s": 9}\\nnoise\\n{"bytes_match": true}', flush=True)"""
    python.write_text(f"#!{probe.sys.executable}\n{lines}\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(probe.sys, "executable", str(python))
    monkeypatch.setattr(probe.ctypes, "CDLL", lambda name: None)
    result = probe.live_read(tiny, timeout_s=3, routes=["direct", "gds"])
    assert result.io_path == "direct" and ending in result.routes["gds"].error


@pytest.mark.gpu
def test_live_read(tiny, tmp_path, monkeypatch):
    with make_backend("gpu"):
        monkeypatch.chdir(tmp_path)
    result = probe.live_read(tiny, timeout_s=60)
    assert result.routes["direct"].works and result.routes["buffered"].works and result.ram_gb_s > 1
    assert not os.listdir()


@pytest.mark.gpu
def test_the_cufile_route_gives_the_same_logits(tmp_path, monkeypatch):
    """Whether by DMA or in cuFile's compat mode."""
    path, passes = (
        write_tiny(tmp_path / "m.gguf", layers=12, n_ff=1024),
        (random_tokens(9), [1], [2]),
    )
    with load(path, "gpu") as runner:
        resident = run(runner, *passes)
    device = path.stat().st_dev
    if not Path(f"/run/udev/data/b{os.major(device)}:{os.minor(device)}").exists():
        pytest.skip("cuFile needs udev's record of the disk")
    assert (
        sum(probe.live_read(path, timeout_s=60, routes=["gds"]).routes["gds"].counters.values()) > 0
    )
    monkeypatch.chdir(tmp_path)  # for cufile.log
    with load(path, "gpu", room=half, ram=0, io="gds") as runner:
        assert np.array_equal(run(runner, *passes), resident)
