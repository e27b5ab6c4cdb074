"""Launch shapes, from the device's properties. The shared-memory sums mirror structs that the kernels assert on."""

from dataclasses import dataclass
from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.source import Kernel, grid_bytes
from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.tensor import bytes_of
from ntx_gds.sizes import KIB, ceil_div, round_up

STORE, ADD, GATE, ROPE, CLAMPED_GATE, STORE_ONE = range(6)  # matvec's epilogues
MATMUL_STEP = 256
SHORTLIST_CAPACITY = 512
_MAX_STAGES = 4


@dataclass(frozen=True)
class Limits:
    arch: int
    multiprocessors: int
    shared_bytes: int  # the most that a block can have

    @property
    def overlaps_kernels(self) -> bool:
        return self.arch >= 90

    def shared_for(self, blocks: int) -> int:
        """A block's share when so many are to fit on a multiprocessor. The driver takes 1 KiB of each."""
        return (self.shared_bytes + KIB) // blocks - KIB


def kernel(
    name: str, threads: int, shared_bytes: int = 0, formats: tuple[Type, ...] = (), **constants: int
) -> Kernel:
    return Kernel(name, threads, shared_bytes, formats, tuple(constants.items()))


SHORTLIST = kernel("topk_logits", 1024, CAPACITY=SHORTLIST_CAPACITY)
COPY_ROWS = kernel("copy_rows", 256)
UPLOAD, UPLOAD_BLOCKS = kernel("upload", 256, LOADS_IN_FLIGHT=4), 32
FINISH = {add: kernel("epilogue", 256, ADD=add) for add in (False, True)}


@cache
def dequantize(kind: Type, to_halves: bool) -> Kernel:
    return kernel("dequantize", 256, 0, (kind,), TO_F16=to_halves)


@cache
def shrink(kind: Type) -> Kernel:
    return kernel("requantize", 256, 0, (kind,))


def _chunks(kind: Type, columns: int, step_values: int) -> int:
    """16-byte copies that cover one step of a row, wherever it starts."""
    step_bytes = bytes_of(kind, step_values)
    return ceil_div(step_bytes, 16) + bool(step_bytes % 16 or bytes_of(kind, columns) % 16)


@cache
def matvec(
    limits: Limits,
    formats: tuple[Type, ...],
    columns: int,
    norm: bool,
    epilogue: int,
    dims: Dims | None = None,
    name: str = "matvec",
) -> Kernel | None:
    """None if the input does not fit in shared memory."""
    grids = sum(map(grid_bytes, set(formats)))
    input_bytes = round_up(columns // 32 * 76 + 256, 16)
    shapes = [
        (warps, runs) for warps in (16, 8, 4, 2) for runs in ((2, 1) if columns > 1024 else (1,))
    ]
    # Where kernels overlap, blocks go to whichever multiprocessor has room first, and two of ours on one hold up the
    # whole launch. So each takes over half the memory, and if it can, little enough for attention to start beside it.
    least = limits.shared_for(2) + 2 * KIB if limits.overlaps_kernels else 0
    rooms = [least + 7 * KIB] if limits.overlaps_kernels and limits.shared_bytes > 128 * KIB else []
    if (
        name == "expert_matvec" and rooms
    ):  # down starts beside gate and up, and fetches its misses meanwhile
        least, rooms = 0, [limits.shared_for(2)]
    for room in (*rooms, limits.shared_bytes):
        for warps, runs in shapes:
            stage_bytes = (
                warps * 2 * 16 * (1 + max(_chunks(kind, columns, 1024 * runs) for kind in formats))
            )
            stages = min(_MAX_STAGES, (room - grids - input_bytes) // stage_bytes)
            if stages >= 2 and (room == limits.shared_bytes or warps == 16):
                return kernel(
                    name,
                    32 * warps,
                    max(least, input_bytes + stages * stage_bytes),
                    formats,
                    COLUMNS=columns,
                    NORM=norm,
                    EPILOGUE=epilogue,
                    LANE_RUNS=runs,
                    STAGES=stages,
                    HEAD_DIM=dims.head_dim if dims else 2,
                    ROPE_NEOX=dims.rope_neox if dims else False,
                )
    return None


def token_tile(tokens: int) -> int:
    return next((size for size in (8, 16, 32) if tokens <= size), 64)


@cache
def matmul(
    limits: Limits,
    formats: tuple[Type, ...],
    columns: int,
    tokens: int,
    wanted: tuple[int, int, int] = (8, 2, 4),
) -> Kernel | None:
    """`tokens` is a `token_tile`. `wanted` is warps, tiles and stages. None if no two stages fit in shared memory."""
    grids = sum(map(grid_bytes, set(formats))) + 8 * tokens  # expert_matmul also notes its tokens
    pitch = 16 * max(_chunks(kind, columns, MATMUL_STEP) | 1 for kind in formats)
    for warps, tiles in (
        wanted[:2],
        (4, 2),
        (4, 1),
        (1, 1),
    ):  # the more rows share a block's tokens, the faster
        stage_bytes = warps * tiles * 16 * pitch + tokens * 576
        if (stages := min(wanted[2], (limits.shared_bytes - grids) // stage_bytes)) >= 2:
            constants = {
                "COLUMNS": columns,
                "BLOCK_TOKENS": tokens,
                "WARP_TILES": tiles,
                "STAGES": stages,
            }
            return kernel("matmul", 32 * warps, stages * stage_bytes, formats, **constants)
    return matmul(limits, formats, columns, tokens // 2, wanted) if tokens > 8 else None


@cache
def matmul_splits(limits: Limits, chosen: Kernel, blocks: int, most: int) -> int:
    """Into how many slices to cut the columns, so that the blocks fill the device in even waves."""
    steps = ceil_div(chosen["COLUMNS"], MATMUL_STEP)
    resident = min(4, (limits.shared_bytes + KIB) // (chosen.shared_bytes + KIB))

    def cost(splits: int) -> float:
        each = ceil_div(blocks * splits, limits.multiprocessors)  # on the busiest multiprocessor
        return max(each, 0.75 * resident) * (ceil_div(steps, splits) + 1.5)

    return min(range(1, max(1, min(most, steps, 16)) + 1), key=cost)


@cache
def to_halves(columns: int, norm: bool, gated: bool, clamped: bool = False) -> Kernel:
    threads = min(1024, round_up(ceil_div(columns, 8), 32))
    return kernel("to_f16", threads, COLUMNS=columns, NORM=norm, GATED=gated, CLAMPED=clamped)
