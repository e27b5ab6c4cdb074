"""Disk to VRAM through KvikIO: by cuFile, or by its own threads and pinned bounce buffers."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import PIECE_BYTES, READ_THREADS, IOPath, Reader
from ntx_gds.report import Reporter


class _DeviceBytes:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


class KvikioReader(Reader[Tensor]):
    """The route `gds` calls cuFile. Whether that gives DMA is for the caller to prove first."""

    def __init__(self, files: Mapping[Path, int], route: IOPath, reporter: Reporter) -> None:
        import kvikio
        import kvikio.defaults

        super().__init__(files, route, reporter)
        self._kvikio, self._cleanup = kvikio, ExitStack()
        if route == "gds":
            self.path = route
        settings = {
            "compat_mode": kvikio.CompatMode.OFF if route == "gds" else kvikio.CompatMode.ON,
            "auto_direct_io_read": self.path != "buffered",
            "num_threads": 2
            * READ_THREADS,  # a thread does not read while it copies its piece to the GPU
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
            raise NtxError(
                f"KvikIO cannot open {next(iter(files))}: {error}. Run `ntx-gds doctor` on it."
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
        self, path: Path, offset: int, nbytes: int, out: Tensor, at: int
    ) -> Callable[[], int]:
        # One task to a future: a future of several gives up at the first failure, with the others still writing.
        future = self._files[path].pread(
            _DeviceBytes(out.address + at, nbytes), nbytes, offset, PIECE_BYTES
        )
        result: Callable[[], int] = future.get
        return result
