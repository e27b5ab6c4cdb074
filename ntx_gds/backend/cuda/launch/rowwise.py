"""Chooses the launch configurations of the post-norm and of the scales at both ends of a pass."""

from functools import cache

from ntx_gds.backend.cuda.launch.base import MAX_THREADS, WARP_SIZE, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.rowwise import MAX_BRANCHES
from ntx_gds.sizes import ceil_div, round_up

START_STREAM = configure("start_stream", threads=256, MAX_BRANCHES=MAX_BRANCHES)
SOFT_CAP = configure("soft_cap", threads=512)


@cache
def add_normed_kernel(columns: int, num_branches: int) -> Kernel:
    """Returns the kernel whose threads take a row, four values at a time, in the fewest rounds."""
    groups = columns // 4
    rounds = ceil_div(groups, MAX_THREADS)
    threads = round_up(ceil_div(groups, rounds), WARP_SIZE)
    return configure("add_normed", threads=threads, COLUMNS=columns, BRANCHES=num_branches)
