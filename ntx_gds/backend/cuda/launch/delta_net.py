"""Chooses the launch configurations of the Gated DeltaNet kernels.

The sizes in bytes mirror structs in kernels/delta_net/.
"""

from functools import cache
from typing import Any

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, RUN_VALUES, Limits, configure
from ntx_gds.backend.cuda.source import Kernel, grid_bytes
from ntx_gds.backend.ops.delta_net import DeltaNetDims

CHUNK_ROWS = 32  # The chunked form solves for this many rows at once.
SLICE_COLUMNS = 32  # A block of delta_recur or delta_commit takes this many columns of a state.
GATES_BYTES = 8  # struct Gates
COEFFICIENTS_BYTES = 8 * CHUNK_ROWS + 16  # struct ChunkCoefficients
KDA_GATE_ROWS = 32  # A block of kda_gates takes this many rows.

_MAX_FUSED_N_EMBD = 8192  # The fused kernel keeps a row of the residual stream in registers.
_RECUR_ROWS = 16  # The unfused kernel loads this many rows at once.


def normed_qk_bytes(dims: DeltaNetDims) -> int:
    """Returns the size of struct NormedQK, which is one head's query and key."""
    return 8 * dims.key_dim


@cache
def delta_inputs_kernel(dims: DeltaNetDims) -> Kernel:
    return configure("delta_inputs", threads=256, **_constants(dims))


@cache
def delta_recur_kernel(dims: DeltaNetDims) -> Kernel:
    """Returns the recurrent kernel that reads what delta_inputs has prepared."""
    return _recur_kernel(dims, (Type.F32,), n_embd=0, num_rows=_RECUR_ROWS)


@cache
def fused_delta_recur_kernel(
    limits: Limits, dims: DeltaNetDims, formats: tuple[Type, ...], n_embd: int
) -> Kernel | None:
    """Returns the recurrent kernel for one row, which also projects beta and alpha.

    `formats` are the types of those two matrices. Returns None if a row of each does not fit.
    """
    kernel = _recur_kernel(dims, formats, n_embd=n_embd, num_rows=1)
    fits = kernel.shared_bytes + grid_bytes(formats) <= limits.shared_bytes
    return kernel if fits and n_embd <= _MAX_FUSED_N_EMBD else None


@cache
def fused_kda_recur_kernel(dims: DeltaNetDims) -> Kernel:
    """Returns KDA's recurrent kernel for one row, which needs no delta_inputs."""
    return _recur_kernel(dims, (Type.F32,), n_embd=0, num_rows=1)


@cache
def kda_gates_kernel(dims: DeltaNetDims, formats: tuple[Type, ...]) -> Kernel:
    """`formats` are the types of f_b and g_b."""
    return configure(
        "kda_gates",
        threads=dims.key_dim,
        shared_bytes=4 * KDA_GATE_ROWS * dims.key_dim,
        formats=formats,
        BLOCK_ROWS=KDA_GATE_ROWS,
        **_constants(dims),
    )


@cache
def delta_solve_kernel(dims: DeltaNetDims) -> Kernel:
    overlap_bytes = 8 * (CHUNK_ROWS + 4)
    gates_and_run_bytes = 4 * GATES_BYTES + 4
    row_bytes = normed_qk_bytes(dims) + CHUNK_BYTES + overlap_bytes + gates_and_run_bytes
    return configure(
        "delta_solve", threads=128, shared_bytes=CHUNK_ROWS * row_bytes, **_constants(dims)
    )


@cache
def delta_carry_kernel(limits: Limits, dims: DeltaNetDims) -> Kernel:
    """Returns the kernel that carries a state from chunk to chunk, with two threads to a column.

    Blocks are narrow while each can have a multiprocessor of its own.
    """
    narrow_blocks = dims.value_heads * dims.value_dim // 32
    is_wide = dims.value_dim % 64 == 0 and narrow_blocks > limits.multiprocessors
    columns = 64 if is_wide else 32
    qk_bytes = normed_qk_bytes(dims) + CHUNK_BYTES
    v_bytes = 4 * columns + CHUNK_BYTES
    stage_bytes = CHUNK_ROWS * (qk_bytes + COEFFICIENTS_BYTES + v_bytes)
    stages = min(3, limits.shared_bytes // stage_bytes)
    return configure(
        "delta_carry",
        threads=2 * columns,
        shared_bytes=stages * stage_bytes,
        STAGES=stages,
        **_constants(dims),
    )


@cache
def delta_epilogue_kernel(dims: DeltaNetDims) -> Kernel:
    return configure(
        "delta_epilogue", threads=256, SIGMOID_GATE=int(dims.sigmoid_gate), **_constants(dims)
    )


@cache
def delta_commit_kernel(dims: DeltaNetDims) -> Kernel:
    return configure("delta_commit", threads=128, **_constants(dims))


def _recur_kernel(
    dims: DeltaNetDims, formats: tuple[Type, ...], *, n_embd: int, num_rows: int
) -> Kernel:
    decay_bytes = 4 * max(dims.head_decays, 4)
    input_bytes = num_rows * (normed_qk_bytes(dims) + 4 * SLICE_COLUMNS + decay_bytes + 16)
    projection_bytes = 48 + 288 * max(n_embd // RUN_VALUES, 1)
    return configure(
        "delta_recur",
        threads=128,
        shared_bytes=input_bytes + projection_bytes,
        formats=formats,
        FUSED_INPUTS=num_rows == 1,
        N_EMBD=n_embd,
        **_constants(dims),
    )


def _constants(dims: DeltaNetDims) -> dict[str, Any]:
    return {
        "KEY_HEADS": dims.key_heads,
        "VALUE_HEADS": dims.value_heads,
        "KEY_DIM": dims.key_dim,
        "VALUE_DIM": dims.value_dim,
        "CONV_KERNEL": dims.conv_kernel,
        "BY_KEY_HEAD": dims.by_key_head,
        "FUSED_QKVZ": dims.fused_qkvz,
        "CHANNEL_DECAY": dims.channel_decay,
    }
