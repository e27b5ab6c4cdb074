"""Choosing a backend. CUDA's packages are imported only if it is chosen."""

import ctypes
from typing import Literal

from ntx_gds.backend.base import Backend
from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.errors import NoCudaError, NtxError
from ntx_gds.report import Reporter

BackendChoice = Literal["auto", "cuda", "cpu"]


def open_cuda(device: int, reporter: Reporter) -> Backend:
    try:
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise NoCudaError("No NVIDIA driver was found (libcuda.so.1)") from error
    try:
        from ntx_gds.backend.cuda.backend import CudaBackend

        return CudaBackend(device, reporter)
    except ImportError as error:
        extra = "cu13" if version.value >= 13000 else "cu12"
        raise NoCudaError(
            f"The CUDA packages are missing ({error}); install ntx-gds with its {extra} extra"
        ) from error


def open_backend(choice: BackendChoice, device: int | None, reporter: Reporter) -> Backend:
    if choice == "cpu":
        return CpuBackend(reporter)
    try:
        return open_cuda(device or 0, reporter)
    except NoCudaError as error:
        if choice == "cuda" or device is not None:
            asked = "--backend cuda" if device is None else f"--device {device}"
            raise NtxError(
                f"{error}, so {asked} cannot work. Run `ntx-gds doctor`, or use --backend cpu."
            ) from error
        reporter.warn(f"{error}. Using the CPU backend, which is much slower.")
        return CpuBackend(reporter)
