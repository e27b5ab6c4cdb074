"""Prints what NVML knows as JSON. It runs as a script in its own process, because a sick driver makes NVML hang."""

import json
from collections.abc import Callable
from typing import Any


def query() -> dict[str, Any]:
    try:
        import pynvml
    except ImportError:
        return {"state": "missing"}
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return {"state": "failed", "error": str(error)}
    gpus = [_optional(_describe, pynvml, index) for index in range(count)]
    return {
        "state": "ok",
        "version": _optional(pynvml.nvmlSystemGetDriverVersion),
        "cuda_version": _optional(pynvml.nvmlSystemGetCudaDriverVersion),
        "gpus": [gpu for gpu in gpus if gpu],
    }


def _describe(nvml: Any, index: int) -> dict[str, Any]:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    return {
        "address": _optional(lambda: nvml.nvmlDeviceGetPciInfo(handle).busId),
        "name": _optional(nvml.nvmlDeviceGetName, handle),
        "brand": _optional(nvml.nvmlDeviceGetBrand, handle),
        "compute_major": _optional(lambda: nvml.nvmlDeviceGetCudaComputeCapability(handle)[0]),
        "vram_bytes": _optional(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total),
        "bar1_bytes": _optional(lambda: nvml.nvmlDeviceGetBAR1MemoryInfo(handle).bar1Total),
    }


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        value = call(*arguments)
        return value.decode() if isinstance(value, bytes) else value
    except Exception:  # any query can be unsupported, and under WSL a name can be invalid UTF-8
        return None


if __name__ == "__main__":
    print(json.dumps(query()))
