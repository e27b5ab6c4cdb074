"""The one cuBLAS call that we use. It is bound directly, because CuPy's binding refuses graph capture."""

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

from cuda.pathfinder import load_nvidia_dynamic_lib

from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError

_PLAIN, _TRANSPOSED = 0, 1
_FLOAT, _HALF = 0, 2
_COMPUTE_FLOAT = 68
_DEFAULT_ALGORITHM = -1
_ONE, _ZERO = c_float(1), c_float(0)


class Cublas:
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
        _check(
            self._library.cublasSetWorkspace_v2(
                self._handle, c_void_p(workspace.address), c_size_t(workspace.nbytes)
            )
        )

    def gemm(self, x: Tensor, weight: Tensor, out: int, out_stride: int) -> None:
        (tokens, columns), rows = x.shape, weight.shape[0]
        left = (c_void_p(weight.address), _HALF, columns)
        right = (c_void_p(x.address), _HALF, columns)
        result = (c_void_p(out), _FLOAT, out_stride)
        # cuBLAS counts by columns, so it sees out.T = weight @ x.T
        shape = (_TRANSPOSED, _PLAIN, rows, tokens, columns)
        how = (_COMPUTE_FLOAT, c_int(_DEFAULT_ALGORITHM))
        _check(
            self._library.cublasGemmEx(
                self._handle, *shape, byref(_ONE), *left, *right, byref(_ZERO), *result, *how
            )
        )

    def close(self) -> None:
        self._library.cublasDestroy_v2(self._handle)


def _check(status: int) -> None:
    if status:
        raise NtxError(
            f"cuBLAS failed with status {status}. If the GPU is short of memory, lower --vram."
        )
