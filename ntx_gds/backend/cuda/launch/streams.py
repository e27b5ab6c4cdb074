"""Chooses the launch configurations of the kernels in kernels/streams/."""

from enum import IntEnum
from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import (
    MAX_THREADS,
    RUN_VALUES,
    WARP_SIZE,
    Limits,
    configure,
)
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.sizes import ceil_div, round_up

STREAMS = 4  # as in streams.cuh
GATED_READ_COLUMNS = WARP_SIZE // STREAMS  # A block of gated_read takes so many.
MAX_GATE_RANK = MAX_THREADS  # gated_read has a thread for each.
MAX_STREAM_WIDTH = 8192  # mhc_read keeps a row in registers, and stream_project in shared memory.

_THREADS = 256


class WriteKind(IntEnum):
    """These are the values of KIND in stream_write.cu."""

    REPEAT = 0
    GATED = 1
    MHC = 2


@cache
def stream_project_kernel(
    limits: Limits, formats: tuple[Type, ...], n_embd: int, outputs: int, *, norm: bool
) -> tuple[Kernel, int]:
    """Returns the kernel and its blocks for each stream. Together they about fill the GPU."""
    output_threads = round_up(n_embd // RUN_VALUES, WARP_SIZE)
    wanted_outputs = ceil_div(outputs * STREAMS, limits.multiprocessors)
    block_outputs = min(wanted_outputs, MAX_THREADS // output_threads)
    threads = block_outputs * output_threads
    kernel = configure("stream_project", threads=threads, formats=formats, N_EMBD=n_embd, NORM=norm)
    return kernel, ceil_div(outputs, block_outputs)


@cache
def mhc_read_kernel(n_embd: int) -> Kernel:
    threads = min(MAX_THREADS // 2, round_up(n_embd // 4, WARP_SIZE))
    return configure("mhc_read", threads=threads, N_EMBD=n_embd)


@cache
def gated_read_kernel(dtype: Type, n_embd: int, rank: int) -> Kernel:
    return configure(
        "gated_read",
        threads=rank,
        formats=(dtype,),
        N_EMBD=n_embd,
        RANK=rank,
        BLOCK_COLUMNS=GATED_READ_COLUMNS,
    )


@cache
def stream_norm_kernel(n_embd: int) -> Kernel:
    return configure("stream_norm", threads=_elementwise_threads(n_embd), N_EMBD=n_embd)


@cache
def gate_inputs_kernel(n_embd: int, rank: int) -> Kernel:
    return configure("gate_inputs", threads=_elementwise_threads(rank), N_EMBD=n_embd, RANK=rank)


@cache
def stream_mean_kernel(n_embd: int, *, gated: bool) -> Kernel:
    threads = _elementwise_threads(n_embd)
    return configure("stream_mean", threads=threads, N_EMBD=n_embd, GATED=gated)


@cache
def stream_write_kernel(n_embd: int, kind: WriteKind) -> Kernel:
    threads = _elementwise_threads(n_embd)
    return configure("stream_write", threads=threads, N_EMBD=n_embd, KIND=kind)


def _elementwise_threads(columns: int) -> int:
    return min(_THREADS, round_up(columns // 4, WARP_SIZE))
