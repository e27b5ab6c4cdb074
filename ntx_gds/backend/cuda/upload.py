"""Uploads pinned memory with a kernel.

Where RAM answers slowly, a kernel's many reads in flight fill PCIe better than a copy engine does.
"""

import time
from statistics import median

from cuda.bindings import driver as cu

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Stream, Upload
from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, Launcher
from ntx_gds.backend.cuda.launch.core import UPLOAD, UPLOAD_BLOCKS
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import MIB

_SAMPLE_BYTES = 128 * MIB
_TRIALS = 9
# The kernel must take less than this share of the copy engine's time, because beside the ops it
# loses about 3%.
_MAX_TIME_RATIO = 0.97


class KernelUpload:
    """Stands in for `stream.upload`. `launcher` must queue its kernels on that stream."""

    def __init__(self, launcher: Launcher, stream: Stream) -> None:
        self._launcher = launcher
        self._stream = stream

    def __call__(self, source: Array, out: Tensor) -> None:
        """Queues an upload, whose size must be a multiple of 16 bytes."""
        status, pointer = cu.cuMemHostGetDevicePointer(source.ctypes.data, 0)
        if status:  # The memory is not pinned, so a kernel cannot read it.
            self._stream.upload(source, out)
            return
        self._launcher.launch(
            UPLOAD,
            (UPLOAD_BLOCKS, 1, 1),
            source=Tensor(int(pointer), (source.nbytes,)),
            out=out,
            chunks=source.nbytes // CHUNK_BYTES,
        )

    def is_faster(self, memory: Array, scratch: Tensor) -> bool:
        """Times the kernel against the copy engine. Blocks, and overwrites `scratch`.

        They take turns, as other users of the machine move the link's rate more than they differ.
        """
        sample = memory[:_SAMPLE_BYTES]

        def seconds(upload: Upload) -> float:
            started = time.perf_counter()
            for start in range(0, sample.nbytes, scratch.nbytes):
                upload(sample[start : start + scratch.nbytes], scratch)
            self._stream.sync()
            return time.perf_counter() - started

        ratios = [seconds(self) / seconds(self._stream.upload) for _ in range(_TRIALS)]
        return median(ratios) < _MAX_TIME_RATIO
