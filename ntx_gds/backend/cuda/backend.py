"""The CUDA backend: memory, and the parts that make it up."""

import dataclasses
import importlib.util
import math
import os
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from timeit import repeat

from cuda.bindings import driver as cu
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import arena_bytes
from ntx_gds.backend.base import Backend, Event, Upload
from ntx_gds.backend.cuda.driver import Context, CudaEvent, CudaStream, check
from ntx_gds.backend.cuda.io import KvikioReader
from ntx_gds.backend.cuda.launch.core import COPY_ROWS, Limits
from ntx_gds.backend.cuda.launcher import CudaLauncher
from ntx_gds.backend.cuda.ops.all_ops import AllOps, workspace
from ntx_gds.backend.cuda.ops.gemm import ALWAYS_OURS
from ntx_gds.backend.cuda.upload import KernelUpload
from ntx_gds.backend.ops.core import Dims, Ops
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice, Reader
from ntx_gds.report import Reporter
from ntx_gds.sizes import GIB, KIB, MIB, ceil_div

_BLAS_BYTES = 32 * MIB - 256
_LIBRARY_BYTES = 160 * MIB  # for what loads later: cuBLAS's code and buffers, our kernels, graphs
_LEFT_FREE_BYTES = 384 * MIB  # by the automatic budget, for a desktop's changing needs
_ASSUMED_CONTEXT_BYTES = 640 * MIB  # without NVML
_CONTEXT_BYTES: dict[int, int] = {}  # by GPU; only a process's first backend can measure it
# A token's time, fitted to the resident benchmarks: the share of a copy's bandwidth that matvec reaches, the gaps
# between kernels for each matrix, and the host's turn.
_MATVEC_SHARE, _MATRIX_LATENCY_S, _HOST_S = 0.92, 2e-6, 1e-4
_FEW_ROWS = 2.0  # the time of 16 rows over that of one
_COPIES = 10
_PROBE_BYTES = 4 * KIB  # for a block, and a divisor of any slot


class CudaBackend(Backend):
    name = "cuda"
    granule = 2 * MIB
    chunk_rows = 2048
    compute: CudaStream
    copy: CudaStream

    def __init__(self, device: int, reporter: Reporter, *, imitate: Limits | None = None) -> None:
        """With `imitate`, kernels take an older card's shapes and are compiled from its PTX."""
        super().__init__()
        if importlib.util.find_spec("kvikio") is None:
            raise ImportError("No module named 'kvikio'")
        self._reporter = reporter
        self.context = Context(device)
        self.description, self.pci_bus_id = self.context.name, self.context.pci_bus_id
        self.limits = imitate or self.context.limits
        target = f"{'compute' if imitate else 'sm'}_{self.limits.arch}"
        before = _nvml_usage(self.context.pci_bus_id)
        self.context.start()
        self.compute, self.copy = self._stream(), self._stream(urgent=True)
        measured = _context_bytes(before, _nvml_usage(self.context.pci_bus_id))
        self._context_bytes = _CONTEXT_BYTES.setdefault(device, measured)
        self._free_at_start = self.context.free_bytes()
        shared = self.limits, target, self.description, self.alloc(_BLAS_BYTES), reporter
        self.launcher = self.cleanup.enter_context(closing(CudaLauncher(self.compute, *shared)))
        self._upload = KernelUpload(
            self.cleanup.enter_context(closing(CudaLauncher(self.copy, *shared))), self.copy
        )

    def check_weights(self, tensors: Iterable[Tensor]) -> None:
        if any(tensor.address % 16 for tensor in tensors):
            raise NtxError(
                "The CUDA kernels need tensors on 16-byte boundaries, and this file's general.alignment is smaller. "
                "Convert the model again, or use --backend cpu."
            )

    def free_bytes(self) -> int:
        return self._context_bytes + self._free_at_start

    def automatic_budget(self) -> int:
        return self.free_bytes() - _LEFT_FREE_BYTES

    def overhead_bytes(self) -> int:
        return self._context_bytes + self.footprint(_BLAS_BYTES) + _LIBRARY_BYTES

    def used_bytes(self) -> int:
        own = _nvml_usage(self.context.pci_bus_id).own
        return own or self._context_bytes + max(
            self.allocated_bytes, self._free_at_start - self.context.free_bytes()
        )

    def _allocate(self, nbytes: int) -> int:
        pointer = check(cu.cuMemAlloc(nbytes))
        self.cleanup.callback(cu.cuMemFree, pointer)
        return int(pointer)

    def pin(self, memory: Array) -> bool:
        flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP
        if cu.cuMemHostRegister(memory.ctypes.data, memory.nbytes, flags)[
            0
        ]:  # the driver API keeps no error to clear
            return False
        self.cleanup.callback(lambda: cu.cuMemHostUnregister(memory.ctypes.data))
        return True

    def map_for_kernels(self, memory: Array, scratch: Tensor) -> int | None:
        status, address = cu.cuMemHostGetDevicePointer(memory.ctypes.data, 0)
        if status:
            return None
        blocks, source = ceil_div(scratch.nbytes, _PROBE_BYTES), memory[: scratch.nbytes]
        args = struct.pack(
            "4Qq", int(address), 0, scratch.address, 0, scratch.nbytes // blocks // 16
        )
        by_kernel = self.launcher.seconds(
            lambda: self.launcher.launch(COPY_ROWS, (blocks, 1, 1), args)
        )
        by_stream = self.launcher.seconds(lambda: self.compute.upload(source, scratch))
        return int(address) if by_kernel < by_stream + max(by_stream, _HOST_S) else None

    def faster_upload(self, memory: Array, scratch: Tensor) -> Upload | None:
        return self._upload if self._upload.is_faster(memory, scratch) else None

    def event(self) -> Event:
        event = CudaEvent(self.context)
        self.cleanup.callback(cu.cuEventDestroy, event.handle)
        return event

    def open_reader(self, files: Mapping[Path, int], choice: IOChoice) -> Reader[Tensor]:
        return KvikioReader(files, "direct" if choice == "auto" else choice, self._reporter)

    def workspace_bytes(self, dims: Dims, rows: int) -> int:
        return arena_bytes(self, workspace(self.limits, dims, rows))

    def make_ops(self, dims: Dims, rows: int) -> Ops:
        return AllOps.make(self, self.launcher, dims, rows)

    def memory_gb_s(self, budget: int) -> float:
        nbytes = max(
            16 * MIB, min(GIB, (min(budget, self.free_bytes()) - self.overhead_bytes()) // 2)
        )
        with self.scope():
            source, out = self.alloc(nbytes), self.alloc(nbytes)

            def copies() -> None:  # not in a graph, where a copy reaches only 80% of the bandwidth
                for _ in range(_COPIES):
                    self.compute.copy(source, out)
                self.compute.sync()

            return 2 * _COPIES * nbytes / min(repeat(copies, number=1, repeat=3)) / 1e9

    def pass_estimator(
        self, budget: int, spare_bytes: int
    ) -> Callable[[Sequence[Tensor], int], float]:
        bandwidth = self.memory_gb_s(budget) * 1e9

        @cache
        def seconds_per_value(rows: int) -> float:
            """Of cuBLAS, and of writing the halves that it reads."""
            with self.scope():
                memory = self.alloc(2 * 4096 * (4096 + 3 * rows))
                weight = memory.view(0, (4096, 4096), Type.F16)
                x = memory.view(weight.nbytes, (rows, 4096), Type.F16)
                seconds = self.launcher.seconds(
                    lambda: self.launcher.gemm(x, weight, x.address + x.nbytes, 4096)
                )
            return seconds / 4096**2 + 2 / bandwidth

        def estimate(matrices: Sequence[Tensor], rows: int) -> float:
            seconds = sum(matrix.nbytes for matrix in matrices) / (_MATVEC_SHARE * bandwidth)
            if rows > ALWAYS_OURS:
                seconds += sum(math.prod(matrix.shape) for matrix in matrices) * seconds_per_value(
                    rows
                )
            return (seconds + len(matrices) * _MATRIX_LATENCY_S + _HOST_S) * (
                _FEW_ROWS if 1 < rows <= ALWAYS_OURS else 1
            )

        return estimate

    def setup_s(self) -> float:
        return self.launcher.setup_s

    def run_graph(self, key: Hashable, work: Callable[[], None], *, piece: bool = False) -> None:
        self.launcher.run_graph(key, work, piece)

    def _stream(self, *, urgent: bool = False) -> CudaStream:
        stream = CudaStream(urgent)
        self.cleanup.callback(cu.cuStreamDestroy, stream.handle)
        return stream


@dataclasses.dataclass(frozen=True)
class _Usage:
    total: int = 0
    own: int = 0  # unknown, and so 0, in most containers


def _nvml_usage(pci_bus_id: str) -> _Usage:
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        own = sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())
        return _Usage(pynvml.nvmlDeviceGetMemoryInfo(handle).used, own)
    except pynvml.NVMLError:
        return _Usage()


def _context_bytes(before: _Usage, after: _Usage) -> int:
    """CUDA cannot say what its own context costs, but NVML can."""
    grown = after.total - before.total
    return after.own or (
        grown if 0 < grown < 2 * _ASSUMED_CONTEXT_BYTES else _ASSUMED_CONTEXT_BYTES
    )
