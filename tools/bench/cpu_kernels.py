"""Times the CPU's matvec, in GB/s of weights, by weight type and instruction set."""

import argparse
import ctypes
import itertools
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ntx_gds.backend.ops.core import WEIGHT_TYPES
from ntx_gds.errors import NtxError
from ntx_gds.native.cpus import choose_cpus
from ntx_gds.native.library import InstructionSet, load_library, supported_instruction_sets
from ntx_gds.native.matvec import Matvec, QuantizedInputs

Bytes = NDArray[np.uint8]

_MIB = 2**20
_CACHED_BYTES = 768 * 1024  # This fits in the L2 cache of most processors.
_CALL_BYTES = 8 * _MIB  # A call that reads this much from RAM hides Python's overhead.
_RAM_BYTES = 2048 * _MIB
# Bytes in this range make a normal number of any scale or float, so all types can share them.
_BYTE_RANGE = (0x20, 0x40)


class Weights:
    """Hands out pieces of a large buffer in turn, so that each has left the caches by its next."""

    def __init__(self, num_threads: int) -> None:
        piece = np.random.default_rng(0).integers(*_BYTE_RANGE, _CALL_BYTES, dtype=np.uint8)
        num_pieces = max(_RAM_BYTES // _CALL_BYTES, 2 * num_threads)
        pieces = np.tile(piece, (num_pieces, 1))
        self.in_cache: Iterator[Bytes] = itertools.repeat(piece[:_CACHED_BYTES])
        self.in_ram: Iterator[Bytes] = itertools.cycle(list(pieces))


@dataclass(frozen=True)
class Case:
    matvec: Matvec
    inputs: QuantizedInputs
    seconds: float

    def multiply(self, piece: Bytes) -> int:
        """Multiplies by the whole rows in a piece, and returns their size."""
        row_bytes = self.matvec.row_bytes(self.inputs.dtype, self.inputs.columns)
        size = len(piece) // row_bytes * row_bytes
        self.matvec.dot_rows(piece[:size].reshape(-1, row_bytes), self.inputs)
        return size

    def one_thread_gb_s(self, pieces: Iterator[Bytes]) -> float:
        """Returns the median rate of the calls, which ignores those that were interrupted."""
        rates: list[float] = []
        deadline = time.thread_time() + self.seconds
        while not rates or time.thread_time() < deadline:
            start = time.perf_counter()
            size = self.multiply(next(pieces))
            rates.append(size / (time.perf_counter() - start))
        return float(np.median(rates)) / 1e9

    def all_threads_gb_s(
        self, pieces: Iterator[Bytes], pool: ThreadPoolExecutor, cpus: list[int]
    ) -> float:
        """Returns the rate of a thread on each CPU together, by the wall clock."""
        start = time.perf_counter()

        def work(cpu: int) -> int:
            os.sched_setaffinity(0, {cpu})
            size = self.multiply(next(pieces))
            while time.perf_counter() < start + self.seconds:
                size += self.multiply(next(pieces))
            return size

        return sum(pool.map(work, cpus)) / (time.perf_counter() - start) / 1e9


def _weight_type(name: str) -> Type:
    types = {dtype.name: dtype for dtype in WEIGHT_TYPES}
    if name.upper() not in types:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(sorted(types))}")
    return types[name.upper()]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.cpu_kernels", description=__doc__)
    parser.add_argument("types", nargs="*", type=_weight_type, help="default: all weight types")
    builds = parser.add_mutually_exclusive_group()
    builds.add_argument(
        "--instruction-set",
        action="append",
        type=InstructionSet,
        choices=list(InstructionSet),
        help="may be repeated; default: all that this processor has",
    )
    builds.add_argument(
        "--library", action="append", metavar="PATH", help="another build to time; may be repeated"
    )
    parser.add_argument("--columns", type=_positive, default=4096, help="default: %(default)s")
    parser.add_argument("--inputs", type=_positive, default=1, help="default: %(default)s")
    parser.add_argument("--threads", type=_positive, help="default: those of the CPU backend")
    parser.add_argument(
        "--milliseconds", type=_positive, default=30, help="for each figure; default: %(default)s"
    )
    return parser.parse_args()


def _load_builds(args: argparse.Namespace) -> dict[str, Matvec]:
    if not args.library:
        instruction_sets = args.instruction_set or supported_instruction_sets()
        return {each: Matvec(load_library(each)) for each in instruction_sets}
    try:
        return {path: Matvec(ctypes.CDLL(os.path.abspath(path))) for path in args.library}
    except (OSError, AttributeError) as error:
        raise NtxError(f"{error}. Give --library a build of kernels/cpu.") from error


def _print_table(args: argparse.Namespace) -> None:
    builds = _load_builds(args)
    cpus = choose_cpus(args.threads, None)
    dtypes = args.types or sorted(WEIGHT_TYPES, key=lambda dtype: dtype.name)
    x = np.random.default_rng(0).standard_normal((args.inputs, args.columns), np.float32)
    try:
        cases = {
            (dtype, name): Case(matvec, matvec.quantize(dtype, x), args.milliseconds / 1000)
            for dtype in dtypes
            for name, matvec in builds.items()
        }
    except ValueError as error:
        raise NtxError(f"{error}. Choose other --columns, or other types.") from error
    weights = Weights(len(cpus))

    print(f"GB/s of weights, with --columns {args.columns} --inputs {args.inputs}\n")
    print(f"| Type | Build | Cache, 1 thread | RAM, 1 thread | RAM, {len(cpus)} together |")
    print("|---|---|--:|--:|--:|")
    with ThreadPoolExecutor(len(cpus)) as pool:
        for (dtype, name), case in cases.items():
            cached = case.one_thread_gb_s(weights.in_cache)
            alone = case.one_thread_gb_s(weights.in_ram)
            together = case.all_threads_gb_s(weights.in_ram, pool, cpus)
            print(f"| {dtype.name} | {name} | {cached:.1f} | {alone:.1f} | {together:.1f} |")


def main() -> None:
    try:
        _print_table(_parse_arguments())
    except NtxError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
