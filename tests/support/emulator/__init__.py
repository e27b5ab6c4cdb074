"""Runs the CUDA ops without a GPU: g++ compiles each kernel against a CPU model of threads and PTX.

It checks indexing, barriers, alignment and arithmetic. It says nothing of speed or of the real instructions.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from ntx_gds.backend.arena import arena_bytes
from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.cpu.core import as_bytes
from ntx_gds.backend.cuda.ops.all_ops import AllOps, workspace
from ntx_gds.backend.tensor import Tensor
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter

FLAGS = "-std=c++17 -O1 -shared -fPIC -w -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE -fsanitize=alignment"
ENTRY = """
static Args given;
extern "C" int emulate(unsigned x, unsigned y, unsigned z, const void* args, int size) {
    if (size != sizeof given) return 1;
    memcpy(&given, args, size);
    return run_grid({x, y, z}, [] { %s(given); }) ? 0 : 2;
}
"""


@cache
def build(kernel):
    own = {path.name: path.read_text() for path in sorted(Path(__file__).parent.glob("*.*h"))}
    files = {**kernel.headers(), **own, "main.cpp": kernel.source() + ENTRY % kernel.name}
    library = (
        cache_dir()
        / "emulated"
        / f"{hashlib.sha256(repr((files, FLAGS)).encode()).hexdigest()[:32]}.so"
    )
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text.replace('_Pragma("unroll")', ""))
            command = [
                "g++",
                *FLAGS.split(),
                "-fno-sanitize-recover",
                "-I.",
                "main.cpp",
                "-o",
                "kernel.so",
            ]
            subprocess.run(command, cwd=folder, check=True)
            os.replace(Path(folder, "kernel.so"), library)
    return ctypes.CDLL(str(library))


class EmulatedLauncher:
    def __init__(self, limits):
        self.limits = limits

    def launch(self, kernel, grid, args):
        assert kernel.shared_bytes <= self.limits.shared_bytes and min(grid) > 0
        status = build(kernel).emulate(*grid, args, len(args))
        assert status == 0, f"{kernel}: {['', 'wrong size of arguments', 'deadlock'][status]}"

    def gemm(self, x, weight, out, out_stride):
        left, right = (
            as_bytes(t).view(np.float16).reshape(t.shape).astype(np.float32) for t in (x, weight)
        )
        memory = as_bytes(Tensor(out, (4 * ((len(left) - 1) * out_stride + len(right)),)))
        np.ndarray((len(left), len(right)), np.float32, memory, strides=(4 * out_stride, 4))[:] = (
            left @ right.T
        )

    def fastest(self, key, ways):
        return len(ways) - 1


class EmulatedBackend(CpuBackend):
    def __init__(self, limits):
        super().__init__(Reporter())
        self.limits, self.launcher = limits, EmulatedLauncher(limits)

    def workspace_bytes(self, dims, rows):
        return arena_bytes(self, workspace(self.limits, dims, rows))

    def make_ops(self, dims, rows):
        return AllOps.make(self, self.launcher, dims, rows)
