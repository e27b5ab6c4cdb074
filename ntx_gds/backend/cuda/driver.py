"""Wraps the CUDA driver's errors, context, streams and events, through cuda-python."""

from typing import Any

from cuda.bindings import driver as cu

from ntx_gds.arrays import Array
from ntx_gds.backend.base import CopyTimer, Event, Stream
from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NoCudaError, NtxError

MIN_ARCH = 75


def check(result: tuple[Any, ...]) -> Any:
    """Unpacks cuda-python's (status, values...), and raises NtxError on an error."""
    status = result[0]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise NtxError(
            "The GPU ran out of memory. Close other programs that use it, or lower --vram."
        )
    if status:
        raise NtxError(f"CUDA failed with {status.name}. Run `ntx-gds doctor` to check the driver.")
    return result[1] if len(result) == 2 else result[1:]


class Context:
    """One GPU's primary context, which KvikIO and cuBLAS share. It takes no VRAM before `start`."""

    def __init__(self, ordinal: int) -> None:
        status = cu.cuInit(0)[0]
        if status:
            raise NoCudaError(f"CUDA did not start ({status.name})")
        num_devices = check(cu.cuDeviceGetCount())
        if ordinal >= num_devices:
            raise NtxError(
                f"--device {ordinal} does not exist. "
                f"This machine has {num_devices} GPU(s), numbered from 0."
            )

        self.device = check(cu.cuDeviceGet(ordinal))
        self.name = _text(check(cu.cuDeviceGetName(256, self.device)))
        self.pci_bus_id = _text(check(cu.cuDeviceGetPCIBusId(32, self.device))).lower()
        major = self.attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.limits = Limits(
            arch=10 * major + minor,
            multiprocessors=self.attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        if self.limits.arch < MIN_ARCH:
            raise NoCudaError(
                f"{self.name} is older than the RTX 20 series (compute capability 7.5)"
            )

    def start(self) -> None:
        """Retains the context, and makes it current.

        It is never released, because KvikIO's threads keep streams of it until the process ends.
        """
        _, was_active = check(cu.cuDevicePrimaryCtxGetState(self.device))
        self._handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
        self.bind()
        if not was_active:
            # The default sets aside a KiB of VRAM for each thread that the card can hold.
            # Stacks grow on demand.
            check(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 0))

    def attribute(self, name: str) -> int:
        """Returns the device's CU_DEVICE_ATTRIBUTE_<name>."""
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.device)))

    def bind(self) -> None:
        """Makes the context current in the calling thread."""
        check(cu.cuCtxSetCurrent(self._handle))

    def free_bytes(self) -> int:
        free, _ = check(cu.cuMemGetInfo())
        return int(free)


class CudaEvent(Event):
    """An event without timing. A thread that waits for it sleeps, and does not spin."""

    def __init__(self, context: Context) -> None:
        self._context = context
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING | cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        self.handle = check(cu.cuEventCreate(int(flags)))

    def sync(self) -> None:
        self._context.bind()
        check(cu.cuEventSynchronize(self.handle))


class CudaStream(Stream):
    """A non-blocking stream, because KvikIO synchronises with the default one.

    The blocks of a `high_priority` stream start before those of others.
    """

    def __init__(self, *, high_priority: bool) -> None:
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        priority = -1 if high_priority else 0
        self.handle = check(cu.cuStreamCreateWithPriority(flags, priority))

    def upload(self, source: Array, out: Tensor) -> None:
        check(cu.cuMemcpyHtoDAsync(out.address, source.ctypes.data, source.nbytes, self.handle))

    def download(self, source: Tensor, out: Array) -> None:
        check(cu.cuMemcpyDtoHAsync(out.ctypes.data, source.address, source.nbytes, self.handle))

    def copy(self, source: Tensor, out: Tensor) -> None:
        check(cu.cuMemcpyDtoDAsync(out.address, source.address, source.nbytes, self.handle))

    def record(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        check(cu.cuEventRecord(event.handle, self.handle))

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        check(cu.cuStreamWaitEvent(self.handle, event.handle, 0))

    def sync(self) -> None:
        check(cu.cuStreamSynchronize(self.handle))


class CudaCopyTimer(CopyTimer):
    """Times a stream between two events."""

    def __init__(self, stream: CudaStream) -> None:
        self._stream = stream
        self._started = check(cu.cuEventCreate(0))
        self._stopped = check(cu.cuEventCreate(0))

    def close(self) -> None:
        cu.cuEventDestroy(self._started)
        cu.cuEventDestroy(self._stopped)

    def start(self) -> None:
        check(cu.cuEventRecord(self._started, self._stream.handle))

    def stop(self) -> None:
        check(cu.cuEventRecord(self._stopped, self._stream.handle))

    def seconds(self) -> float | None:
        result = cu.cuEventElapsedTime(self._started, self._stopped)
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return None
        return float(check(result)) / 1e3


def _text(c_string: bytes) -> str:
    return c_string.split(b"\0")[0].decode(errors="replace").strip()
