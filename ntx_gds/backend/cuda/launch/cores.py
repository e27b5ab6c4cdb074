"""Chooses the launch configurations of the kernels that share work with the CPU's cores."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ntx_gds.backend.cuda.launch.base import MAX_THREADS, WARP_SIZE, Limits, configure
from ntx_gds.backend.cuda.launch.core import Epilogue, matvec_kernel
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.cores import HANDOFF_BYTES

POST_ROWS = configure("post_rows", threads=MAX_THREADS)
END_PASS = configure("end_pass", threads=WARP_SIZE, HANDOFF_BYTES=HANDOFF_BYTES)


class SplitKernels(NamedTuple):
    """The two launches that follow POST_ROWS, and together stand in for one matvec."""

    matvec: Kernel
    finish: Kernel


@cache
def split_kernels(limits: Limits, whole: Kernel) -> SplitKernels:
    """Returns the kernels that give the same bits as the matvec `whole`.

    The norm's sum depends on the size of a block, which is the same for every epilogue.
    """
    constants = whole.constexprs
    norm = bool(constants["NORM"])
    storing = matvec_kernel(limits, whole.formats, constants["COLUMNS"], Epilogue.STORE, norm=norm)
    assert storing and storing.threads == whole.threads
    finish = configure(
        "finish_matvec",
        threads=256,
        EPILOGUE=constants["EPILOGUE"],
        GATE_FUNCTION=constants["GATE_FUNCTION"],
        GATE_LIMIT_BITS=constants["GATE_LIMIT_BITS"],
        HEAD_DIM=constants["HEAD_DIM"],
        ROPE_NEOX=constants["ROPE_NEOX"],
    )
    return SplitKernels(matvec=replace(storing, name="split_matvec"), finish=finish)
