"""Runs each program in drivers/ with the C library's sources, under gcc's sanitizers.

A driver is one C file with a main() that returns 0 on success.
"""

import os
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from ntx_gds.native.library import InstructionSet, supported_instruction_sets
from tools.native.sources import LANGUAGE_FLAGS, c_sources, prepare_includes

pytestmark = pytest.mark.slow

DRIVERS = Path(__file__).parent / "drivers"
DRIVER_NAMES = sorted(path.stem for path in DRIVERS.glob("*.c"))
# These test code that has no vectors of its own, so one instruction set is enough.
DRIVERS_OF_PLAIN_CODE = {"reader", "workers"}
DRIVER_TIMEOUT_S = 600
# The kernels force everything inline, which makes them some 20 times slower to instrument. So this
# replaces that attribute with a harmless one.
DEBUG_FLAGS = ["-Og", "-g1", "-fno-inline", "-Dalways_inline=unused"]
MEMORY_FLAGS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
THREAD_FLAGS = ("-fsanitize=thread",)
ARCHITECTURE_FLAGS = {
    InstructionSet.AVX512: ["-march=x86-64-v4", "-mavx512vnni", "-mavx512vbmi"],
    InstructionSet.AVX2: ["-march=x86-64-v3"],
    InstructionSet.PORTABLE: [],
}
# These replace the user's own options, which could hide a finding.
SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
}


def run(command, **options):
    """Runs a command, and fails the test with its output unless it succeeds."""
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    if process.returncode != 0:
        ending = f"{' '.join(map(str, command))} ended with status {process.returncode}"
        pytest.fail(f"{ending}:\n{process.stdout}{process.stderr}", pytrace=False)


@cache
def without_aslr():
    """Returns the prefix that runs a command at fixed addresses, or none where that is refused.

    With `vm.mmap_rnd_bits` above 28, as on Ubuntu 24.04, older sanitizers find a library where they
    want their shadow memory, and stop with "unexpected memory mapping".
    """
    prefix = ["setarch", platform.machine(), "--addr-no-randomize"]
    if not shutil.which("setarch"):
        return []
    is_allowed = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if is_allowed else []


class SanitizedLibrary:
    """Compiles the library's sources once, so that each driver only has to link with them."""

    def __init__(self, sanitizer_flags, instruction_set, folder):
        if not shutil.which("gcc") and not os.environ.get("CI"):
            pytest.skip("the sanitizers need gcc")
        self._gcc = ["gcc", *LANGUAGE_FLAGS, *DEBUG_FLAGS, *prepare_includes(folder / "include")]
        self._gcc += [*sanitizer_flags, *ARCHITECTURE_FLAGS[instruction_set]]
        self._library = folder / "library.o"
        run([*self._gcc, "-r", "-nostdlib", *c_sources(), "-o", self._library])

    def run_driver(self, name):
        program = self._library.with_name(name)
        run([*self._gcc, "-no-pie", DRIVERS / f"{name}.c", self._library, "-lm", "-o", program])
        environment = os.environ | SANITIZER_OPTIONS
        run([*without_aslr(), program], env=environment, timeout=DRIVER_TIMEOUT_S)


@pytest.fixture(scope="module")
def sanitized_library(tmp_path_factory):
    """Returns a function that builds each library on first use."""

    @cache
    def build(sanitizer_flags, instruction_set):
        return SanitizedLibrary(sanitizer_flags, instruction_set, tmp_path_factory.mktemp("build"))

    return build


def memory_cases():
    """Pairs each driver with the instruction sets that make a difference to it."""
    supported = supported_instruction_sets()
    cases = []
    for driver in DRIVER_NAMES:
        instruction_sets = supported[:1] if driver in DRIVERS_OF_PLAIN_CODE else supported
        cases += [(driver, instruction_set) for instruction_set in instruction_sets]
    return cases


@pytest.mark.parametrize(("driver", "instruction_set"), memory_cases())
def test_no_bad_access_or_undefined_behaviour(sanitized_library, driver, instruction_set):
    sanitized_library(MEMORY_FLAGS, instruction_set).run_driver(driver)


@pytest.mark.parametrize("driver", DRIVER_NAMES)
def test_no_data_race(sanitized_library, driver):
    """The threads' code is the same for every instruction set, so this takes the fastest."""
    sanitized_library(THREAD_FLAGS, supported_instruction_sets()[0]).run_driver(driver)
