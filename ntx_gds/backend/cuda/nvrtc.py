"""Compiles kernels, without needing a GPU, and caches the results on disk."""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.errors import NtxError
from ntx_gds.paths import cache_dir

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
_DIGEST_BYTES = 32


def compile_kernel(kernel: Kernel, target: str) -> bytes:
    """A cubin for a target such as sm_86, or PTX for one such as compute_86."""
    headers = kernel.headers()
    names, texts = [name.encode() for name in headers], [text.encode() for text in headers.values()]
    program = _check(
        nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={target}")]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = (
                _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                .decode()
                .rstrip("\0\n")
            )
            raise NtxError(
                f"NVRTC could not compile {kernel.name} for {target}. Upgrade the CUDA extra.\n{log}"
            )
        if target.startswith("compute_"):
            return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached(kernel: Kernel, target: str) -> bytes | None:
    """None if it was never compiled, or its file is damaged."""
    with contextlib.suppress(OSError):
        stored = _path(kernel, target).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def store(kernel: Kernel, target: str, image: bytes) -> None:
    path = _path(kernel, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(hashlib.sha256(image).digest() + image)
    os.replace(partial.name, path)


def kernel_cache() -> Path:
    return cache_dir() / "kernels"


@cache
def version() -> tuple[int, int]:
    major, minor = _check(nvrtc.nvrtcVersion())
    return major, minor


def _path(kernel: Kernel, target: str) -> Path:
    key = repr((kernel.source(), kernel.headers(), _OPTIONS, target, version()))
    return (
        kernel_cache() / f"{kernel.name}-{target}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    )


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise NtxError(f"NVRTC failed with {result[0].name}. Reinstall the CUDA extra.")
    return result[1] if len(result) == 2 else result[1:]


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_check(get_size(program)))
    _check(get(program, data))
    return bytes(data)
