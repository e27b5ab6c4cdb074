"""Reads from disk to VRAM through KvikIO, with cuFile or with threads and pinned bounce buffers."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import PIECE_BYTES, READ_THREADS, IOPath, PendingPiece, Reader
from ntx_gds.report import Reporter


class _DeviceBytes:
    """Shows a range of VRAM to KvikIO as an array."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


class KvikioReader(Reader[Tensor]):
    """Reads into device memory. It changes KvikIO's process-wide settings until it is closed.

    The route `gds` calls cuFile. The caller must first prove that this really gives DMA.
    """

    def __init__(self, files: Mapping[Path, int], route: IOPath, reporter: Reporter) -> None:
        import kvikio
        import kvikio.defaults

        super().__init__(files, route, reporter)
        self._kvikio = kvikio
        self._cleanup = ExitStack()
        if route == "gds":
            self.path = route
        settings = {
            "compat_mode": kvikio.CompatMode.OFF if route == "gds" else kvikio.CompatMode.ON,
            "auto_direct_io_read": self.path != "buffered",
            # A thread does not read while it copies its piece to the GPU.
            "num_threads": 2 * READ_THREADS,
            "bounce_buffer_size": PIECE_BYTES,
        }
        try:
            self._cleanup.enter_context(kvikio.defaults.set(settings))
            self._cleanup.callback(kvikio.bounce_buffer_free)
            self._files = {
                path: self._cleanup.enter_context(kvikio.CuFile(path, "r")) for path in files
            }
        except RuntimeError as error:
            self.close()
            first_path = next(iter(files))
            raise NtxError(
                f"KvikIO cannot open {first_path}: {error}. Run `ntx-gds doctor` on it."
            ) from error

    def register(self, memory: Tensor) -> None:
        buffer = _DeviceBytes(memory.address, memory.nbytes)
        try:
            self._kvikio.memory_register(buffer)
        except RuntimeError as error:
            raise NtxError(
                f"cuFile cannot register a GPU buffer: {error}. Use --io direct."
            ) from error
        self._cleanup.callback(self._kvikio.memory_deregister, buffer)

    def close(self) -> None:
        super().close()
        self._cleanup.close()

    def _start_piece(
        self, path: Path, offset: int, nbytes: int, out: Tensor, out_offset: int
    ) -> PendingPiece:
        buffer = _DeviceBytes(out.address + out_offset, nbytes)
        # This task size gives the future one task. A future of several tasks gives up at the first
        # failure, while the others are still writing.
        task_bytes = PIECE_BYTES
        future = self._files[path].pread(buffer, nbytes, offset, task_bytes)
        pending: PendingPiece = future.get
        return pending
