"""Uploads by a kernel. Where RAM answers slowly, its many reads in flight fill PCIe better than a copy engine does."""

import struct
import time
from statistics import median

from cuda.bindings import driver as cu

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Stream, Upload
from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.ops.gemm import Launcher
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import MIB

_SAMPLE_BYTES, _TURNS = 256 * MIB, 9
_WORTHWHILE = 0.97  # of the copy engine's time. Beside the ops, the kernel loses about 3%


class KernelUpload:
    """`launcher` is that of `stream`."""

    def __init__(self, launcher: Launcher, stream: Stream) -> None:
        self._launcher, self._stream = launcher, stream

    def __call__(self, source: Array, out: Tensor) -> None:
        """Of whole 16-byte chunks."""
        unpinned, address = cu.cuMemHostGetDevicePointer(source.ctypes.data, 0)
        if unpinned:
            self._stream.upload(source, out)
        else:
            args = struct.pack("2Qq", int(address), out.address, source.nbytes // 16)
            self._launcher.launch(shapes.UPLOAD, (shapes.UPLOAD_BLOCKS, 1, 1), args)

    def is_faster(self, memory: Array, scratch: Tensor) -> bool:
        """The two take turns, because other users of the machine move the link's rate by more than they differ."""

        def seconds(upload: Upload) -> float:
            started = time.perf_counter()
            upload(memory[:_SAMPLE_BYTES], scratch)
            self._stream.sync()
            return time.perf_counter() - started

        return (
            median(seconds(self) / seconds(self._stream.upload) for _ in range(_TURNS))
            < _WORTHWHILE
        )
