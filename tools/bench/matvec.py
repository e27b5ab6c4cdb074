"""Times matvec for every weight type, rotating through 1 GB of matrices so that no cache helps.

usage: python -m tools.bench.matvec [TYPE...]
"""

import sys
from collections.abc import Sequence

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.backend import CudaBackend
from ntx_gds.backend.ops.core import WEIGHT_TYPES, Dims, Linear
from ntx_gds.backend.tensor import Tensor
from ntx_gds.report import Reporter
from ntx_gds.sizes import ceil_div
from tools.synthetic.blocks import random_blocks

ROWS, COLUMNS = 28_672, 8_192
_DIMS = Dims(COLUMNS, 64, 8, 128, ROWS, ROWS, 1e-5, rope_neox=False)


def matvec_seconds(backend: CudaBackend, kind: Type) -> float:
    """For one matrix, launch gaps and input preparation included."""
    rng = np.random.default_rng(0)
    blocks = np.tile(random_blocks(kind, 256, COLUMNS, rng, COLUMNS**-0.5), (ROWS // 256, 1))
    with backend.scope():
        ops = backend.make_ops(_DIMS, 1)
        x, out = (backend.alloc(4 * size).view(0, (1, size), Type.F32) for size in (COLUMNS, ROWS))
        backend.from_host(rng.normal(size=COLUMNS).astype(np.float32), x)
        count = ceil_div(10**9, blocks.nbytes)
        matrices = [
            backend.alloc(blocks.nbytes).view(0, (ROWS, COLUMNS), kind) for _ in range(count)
        ]
        for matrix in matrices:
            backend.from_host(blocks, matrix)

        def work() -> None:
            for matrix in 2 * matrices:
                ops.linear(x, Linear(matrix), out)

        return backend.launcher.seconds(work) / (2 * count)


def main(names: Sequence[str]) -> None:
    kinds = [Type[name.upper()] for name in names] or sorted(
        WEIGHT_TYPES, key=lambda kind: kind.name
    )
    with CudaBackend(0, Reporter()) as backend:
        ceiling, q4_k_s = (
            backend.memory_gb_s(backend.free_bytes()),
            matvec_seconds(backend, Type.Q4_K),
        )
        print(f"{backend.description}: a copy moves {ceiling:.0f} GB/s\n")
        print(
            "| Type | Microseconds | GB/s | Of the copy | Of Q4_K's weights a second |\n|---|--:|--:|--:|--:|"
        )
        for kind in kinds:
            seconds = q4_k_s if kind == Type.Q4_K else matvec_seconds(backend, kind)
            gb_s = Tensor(0, (ROWS, COLUMNS), kind).nbytes / seconds / 1e9
            print(
                f"| {kind.name} | {seconds * 1e6:.1f} | {gb_s:.0f} | {gb_s / ceiling:.0%} | {q4_k_s / seconds:.0%} |"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
