"""Chooses the launch configurations of the kernels in kernels/ngram."""

from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import MAX_THREADS, WARP_SIZE, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.ngram import NgramDims
from ntx_gds.sizes import ceil_div, round_up

_CONV_THREADS = 256
_THREAD_CHANNELS = 4


def channel_blocks(dims: NgramDims) -> int:
    """Returns how many blocks of the convolution's kernels share a row."""
    return ceil_div(dims.channels, _THREAD_CHANNELS * _CONV_THREADS)


@cache
def ngram_gate_kernel(dims: NgramDims) -> Kernel:
    threads = min(MAX_THREADS, round_up(dims.n_embd // _THREAD_CHANNELS, WARP_SIZE))
    return configure("ngram_gate", threads=threads, N_EMBD=dims.n_embd, STREAMS=dims.n_streams)


@cache
def ngram_conv_kernel(dims: NgramDims, weight_type: Type) -> Kernel:
    return _history_kernel(
        "ngram_conv",
        dims,
        CONV_KERNEL=dims.conv_kernel,
        DILATION=dims.dilation,
        WEIGHT_IS_F16=weight_type == Type.F16,
        WEIGHT_IS_BF16=weight_type == Type.BF16,
    )


@cache
def ngram_save_kernel(dims: NgramDims) -> Kernel:
    return _history_kernel("ngram_save", dims)


@cache
def ngram_commit_kernel(dims: NgramDims) -> Kernel:
    return _history_kernel("ngram_commit", dims)


def _history_kernel(name: str, dims: NgramDims, **constants: int) -> Kernel:
    constants |= {"CHANNELS": dims.channels, "HISTORY": dims.history}
    return Kernel(name, _CONV_THREADS, constants=tuple(constants.items()))
