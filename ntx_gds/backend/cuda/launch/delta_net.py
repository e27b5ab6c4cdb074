"""Launch shapes of Gated DeltaNet's kernels. The sizes in bytes mirror structs in kernels/delta_net/."""

from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.core import Limits, kernel
from ntx_gds.backend.cuda.source import Kernel, grid_bytes
from ntx_gds.backend.ops.delta_net import DeltaNetDims

CHUNK = 32  # rows
SLICE = 32  # columns of a memory, in a block of `recur` or `commit`
LINK_BYTES = 8 * CHUNK + 16
_WIDEST_ROW = 8192  # that `recur_alone` keeps in registers


def _sizes(dims: DeltaNetDims) -> dict[str, int]:
    return {
        "KEY_HEADS": dims.key_heads,
        "VALUE_HEADS": dims.heads,
        "KEY_DIM": dims.key_size,
        "VALUE_DIM": dims.value_size,
        "CONV_KERNEL": dims.conv_kernel,
    }


def direction_bytes(dims: DeltaNetDims) -> int:
    return 8 * dims.key_size


def _recur(dims: DeltaNetDims, formats: tuple[Type, ...], n_embd: int) -> Kernel:
    inputs = (1 if n_embd else 16) * (8 * dims.key_size + 4 * SLICE + 16)
    return kernel(
        "delta_recur",
        128,
        inputs + 48 + 288 * max(n_embd // 32, 1),
        formats,
        N_EMBD=n_embd,
        **_sizes(dims),
    )


@cache
def inputs(dims: DeltaNetDims) -> Kernel:
    return kernel("delta_inputs", 256, 0, (), **_sizes(dims))


@cache
def recur(dims: DeltaNetDims) -> Kernel:
    return _recur(dims, (Type.F32,), 0)


@cache
def recur_alone(
    limits: Limits, dims: DeltaNetDims, formats: tuple[Type, ...], n_embd: int
) -> Kernel | None:
    """For one row. `formats` are those of strength and step. None if a row of each does not fit in shared memory."""
    chosen = _recur(dims, formats, n_embd)
    fits = chosen.shared_bytes + sum(map(grid_bytes, set(formats))) <= limits.shared_bytes
    return chosen if fits and n_embd <= _WIDEST_ROW else None


@cache
def solve(dims: DeltaNetDims) -> Kernel:
    row_bytes = direction_bytes(dims) + 16 + 8 * (CHUNK + 4) + 36
    return kernel("delta_solve", 128, CHUNK * row_bytes, (), **_sizes(dims))


@cache
def carry(limits: Limits, dims: DeltaNetDims) -> Kernel:
    """Blocks are narrow while each can have a multiprocessor of its own."""
    wide = dims.value_size % 64 == 0 and dims.heads * dims.value_size // 32 > limits.multiprocessors
    columns = 64 if wide else 32
    stage_bytes = CHUNK * (direction_bytes(dims) + 16 + LINK_BYTES + 4 * columns + 16)
    stages = min(3, limits.shared_bytes // stage_bytes)
    return kernel(
        "delta_carry", 2 * columns, stages * stage_bytes, (), STAGES=stages, **_sizes(dims)
    )


@cache
def finish(dims: DeltaNetDims) -> Kernel:
    return kernel("delta_epilogue", 256, 0, (), **_sizes(dims))


@cache
def commit(dims: DeltaNetDims) -> Kernel:
    return kernel("delta_commit", 128, 0, (), **_sizes(dims))
