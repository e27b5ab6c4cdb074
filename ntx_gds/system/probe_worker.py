"""The subprocess behind `probe.live_read`. It prints a JSON line about the GPU, then one for each route."""

import dataclasses
import json
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np

from ntx_gds.backend import links
from ntx_gds.backend.base import Backend
from ntx_gds.backend.select import open_cuda
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import ALIGNMENT, HostReader, IOPath
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB
from ntx_gds.system.probe_result import RouteResult

_CHECKED_BYTES = 64 * MIB
_TIMED_S = 0.4
_COUNTERS = ("n_p2p_reads", "n_nvfs_reads", "n_posix_reads")


def _describe(backend: Backend) -> dict[str, Any]:
    from ntx_gds.backend.cuda.backend import CudaBackend

    assert isinstance(backend, CudaBackend)
    context = backend.context
    published = Path(f"/sys/bus/pci/devices/{context.pci_bus_id}/p2pmem/size")
    return {
        "attributes": {
            "gpu_direct_rdma": context.attribute("GPU_DIRECT_RDMA_SUPPORTED"),
            "dma_buf": context.attribute("DMA_BUF_SUPPORTED"),
        },
        "pci_bus_id": context.pci_bus_id,
        "p2pmem_bytes": int(published.read_text()) if os.access(published, os.R_OK) else None,
        "ram_gb_s": links.ram_gb_s(backend, kernels=False),
    }


def _start_counting() -> None:
    import kvikio.cufile_driver
    from cuda.bindings import cufile

    if not os.path.exists("/proc/modules"):
        raise RuntimeError("cuFile would hang, because /proc/modules is missing")
    kvikio.cufile_driver.initialize()
    cufile.set_stats_level(3)
    cufile.stats_start()


def _counters() -> dict[str, int]:
    from cuda.bindings import cufile

    stats = cufile.StatsLevel3()
    cufile.get_stats_l3(stats.ptr)
    gpus = stats.per_gpu_stats
    return {name: sum(int(getattr(gpus[i], name)) for i in range(len(gpus))) for name in _COUNTERS}


def _try_route(backend: Backend, path: Path, route: IOPath) -> RouteResult:
    files = {path: path.stat().st_size}
    nbytes = min(_CHECKED_BYTES, files[path] - files[path] % ALIGNMENT)
    if route == "gds":
        _start_counting()
    with backend.scope() as cleanup:
        expected, buffer = host_array(nbytes), backend.alloc(nbytes)
        cleanup.enter_context(closing(HostReader(files, route, Reporter()))).start(path, 0, nbytes, expected).wait()
        backend.from_host(~expected, buffer)
        reader = cleanup.enter_context(closing(backend.open_reader(files, route)))
        if reader.path != route:
            return RouteResult(error="The file system refuses O_DIRECT")
        reader.register(buffer)
        reader.start(path, 0, nbytes, buffer).wait()
        bytes_match = np.array_equal(backend.to_host(buffer), expected)
        counters = _counters() if route == "gds" else {}
    gb_s, _ = links.disk_to_device_gb_s(backend, files, route, _TIMED_S)
    return RouteResult(None, bytes_match, gb_s, counters)


def _say(value: dict[str, Any]) -> None:
    print(f"\n{json.dumps(value)}", flush=True)  # on a line of its own, whatever cuFile has printed


def main(path: str, device: str, *routes: str) -> None:
    try:
        backend = open_cuda(int(device), Reporter())
        _say(_describe(backend))
    except Exception as error:
        _say({"error": str(error)})
        return
    for route in routes:
        try:
            result = _try_route(backend, Path(path), cast(IOPath, route))
        except Exception as error:
            result = RouteResult(error=str(error))
        _say(dataclasses.asdict(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # cuFile can hang while it shuts down
