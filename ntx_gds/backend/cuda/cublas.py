"""Binds the one cuBLAS call that we use. CuPy's binding refuses the capture of a CUDA graph."""

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

from cuda.pathfinder import load_nvidia_dynamic_lib

from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError

# These are the values in cublas_api.h and library_types.h.
_CUBLAS_OP_N = 0
_CUBLAS_OP_T = 1
_CUDA_R_32F = 0
_CUDA_R_16F = 2
_CUBLAS_COMPUTE_32F = 68
_CUBLAS_GEMM_DEFAULT = -1

_ALPHA = c_float(1)
_BETA = c_float(0)


class Cublas:
    """A cuBLAS handle on one stream. `workspace` must outlive it."""

    def __init__(self, stream: int, workspace: Tensor) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (OSError, RuntimeError) as error:
            raise NtxError(
                "cuBLAS was not found. Reinstall ntx-gds with its cu12 or cu13 extra."
            ) from error
        self._handle = c_void_p()
        _check(self._library.cublasCreate_v2(byref(self._handle)))
        _check(self._library.cublasSetStream_v2(self._handle, c_void_p(stream)))
        status = self._library.cublasSetWorkspace_v2(
            self._handle, c_void_p(workspace.address), c_size_t(workspace.nbytes)
        )
        _check(status)

    def gemm(self, x: Tensor, weight: Tensor, out: int, out_stride: int) -> None:
        """Queues x @ weight.T, as `Launcher.gemm` describes."""
        num_tokens, columns = x.shape
        rows = weight.shape[0]
        # cuBLAS is column-major, so it is asked for out.T = weight @ x.T.
        status = self._library.cublasGemmEx(
            self._handle,
            _CUBLAS_OP_T,
            _CUBLAS_OP_N,
            rows,  # m
            num_tokens,  # n
            columns,  # k
            byref(_ALPHA),
            c_void_p(weight.address),  # A
            _CUDA_R_16F,
            columns,
            c_void_p(x.address),  # B
            _CUDA_R_16F,
            columns,
            byref(_BETA),
            c_void_p(out),  # C
            _CUDA_R_32F,
            out_stride,
            _CUBLAS_COMPUTE_32F,
            c_int(_CUBLAS_GEMM_DEFAULT),
        )
        _check(status)

    def close(self) -> None:
        self._library.cublasDestroy_v2(self._handle)


def _check(status: int) -> None:
    if status:
        raise NtxError(
            f"cuBLAS failed with status {status}. If the GPU is short of memory, lower --vram."
        )
