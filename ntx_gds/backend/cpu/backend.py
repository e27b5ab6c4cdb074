"""The NumPy backend. Host memory stands in for the device, and its streams run work at once."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from timeit import repeat

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend, Event, Stream
from ntx_gds.backend.cpu.attention import CpuAttentionOps
from ntx_gds.backend.cpu.core import Decoder, as_bytes
from ntx_gds.backend.cpu.delta_net import CpuDeltaNetOps
from ntx_gds.backend.cpu.moe import CpuMoeOps
from ntx_gds.backend.cpu.mtp import CpuMtpOps
from ntx_gds.backend.ops.core import Dims, Ops
from ntx_gds.backend.tensor import Tensor, bytes_of
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import available_ram, host_array
from ntx_gds.io.reader import ALIGNMENT, HostReader, IOChoice, Reader
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB

_SAMPLE = (1024, 4096)  # a matrix to time


class CpuEvent(Event):
    def sync(self) -> None:
        pass


class CpuStream(Stream):
    """Work goes through `run`, so that tests can defer it."""

    def run(self, work: Callable[[], object]) -> None:
        work()

    def upload(self, source: Array, out: Tensor) -> None:
        self.run(
            lambda: np.copyto(as_bytes(out)[: source.nbytes], source.reshape(-1).view(np.uint8))
        )

    def download(self, source: Tensor, out: Array) -> None:
        self.run(lambda: np.copyto(out.view(np.uint8)[: source.nbytes], as_bytes(source)))

    def copy(self, source: Tensor, out: Tensor) -> None:
        self.run(lambda: np.copyto(as_bytes(out), as_bytes(source)))

    def record(self, event: Event) -> None:
        pass

    def wait(self, event: Event) -> None:
        pass

    def sync(self) -> None:
        pass


class CpuReader(Reader[Tensor]):
    def __init__(self, files: Mapping[Path, int], choice: IOChoice, reporter: Reporter) -> None:
        super().__init__(files, choice, reporter)
        self._host = HostReader(files, self.path, reporter)

    def close(self) -> None:
        super().close()
        self._host.close()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Tensor, at: int
    ) -> Callable[[], int]:
        return self._host._start_piece(path, offset, nbytes, as_bytes(out), at)


class _AllOps(CpuMoeOps, CpuAttentionOps, CpuDeltaNetOps, CpuMtpOps):
    pass


class CpuBackend(Backend):
    name = "cpu"
    description = "CPU (NumPy)"
    shares_ram = True
    granule = ALIGNMENT
    chunk_rows = 512
    compute: CpuStream

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self.compute, self.copy = CpuStream(), CpuStream()
        self._reporter = reporter
        self._decoder = Decoder()
        self.cleanup.callback(self._decoder.kept.clear)

    def free_bytes(self) -> int:
        return available_ram()

    def automatic_budget(self) -> int:
        return self.free_bytes() // 2

    def used_bytes(self) -> int:
        return self.allocated_bytes + self._decoder.kept_bytes

    def _allocate(self, nbytes: int) -> int:
        memory = host_array(nbytes)
        self.cleanup.callback(lambda: memory)  # keeps it alive until then
        return int(memory.ctypes.data)

    def pin(self, memory: Array) -> bool:
        return True

    def map_for_kernels(self, memory: Array, scratch: Tensor) -> int | None:
        return int(memory.ctypes.data)

    def event(self) -> Event:
        return CpuEvent()

    def open_reader(self, files: Mapping[Path, int], choice: IOChoice) -> Reader[Tensor]:
        if choice == "gds":
            raise NtxError("--io gds needs the CUDA backend and a GPU. Use --io auto.")
        return CpuReader(files, choice, self._reporter)

    def workspace_bytes(self, dims: Dims, rows: int) -> int:
        return 0

    def make_ops(self, dims: Dims, rows: int) -> Ops:
        return _AllOps(dims, self.compute.run, self.compute.sync, self._decoder)

    def memory_gb_s(self, budget: int) -> float:
        source, out = np.ones(128 * MIB, np.uint8), host_array(128 * MIB)
        return (
            2
            * source.nbytes
            / min(repeat(lambda: np.copyto(out, source), number=1, repeat=3))
            / 1e9
        )

    def pass_estimator(
        self, budget: int, spare_bytes: int
    ) -> Callable[[Sequence[Tensor], int], float]:
        @cache
        def decoding_s(kind: Type) -> float:
            blocks = np.ones((_SAMPLE[0], bytes_of(kind, _SAMPLE[1])), np.uint8)
            return _seconds_per_value(lambda: dequantize(blocks, kind))

        @cache
        def product_s(rows: int) -> float:
            x, matrix = np.ones((rows, _SAMPLE[1]), np.float32), np.ones(_SAMPLE, np.float32)
            return _seconds_per_value(lambda: x @ matrix.T)

        def estimate(matrices: Sequence[Tensor], rows: int) -> float:
            seconds, spare = 0.0, spare_bytes
            for matrix in matrices:
                values = math.prod(matrix.shape)
                spare -= 4 * values
                seconds += values * (
                    product_s(rows) + (decoding_s(matrix.type) if spare < 0 else 0)
                )
            return seconds

        return estimate

    def use_spare(self, constants: Tensor, spare_bytes: int) -> None:
        self._decoder.allow(constants, min(spare_bytes, self.automatic_budget()))


def _seconds_per_value(work: Callable[[], object]) -> float:
    return min(repeat(work, number=1, repeat=3)) / math.prod(_SAMPLE)
