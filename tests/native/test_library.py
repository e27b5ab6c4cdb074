"""Tests how the C library is chosen and loaded, and that a stale one never is."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.native import library
from ntx_gds.native.library import InstructionSet
from tests.support.tiny import write_tiny
from tools.dev.environment import ROOT

# These are the features of each instruction set, by the names that Linux gives them.
LEVEL_2 = {"pni", "ssse3", "sse4_1", "sse4_2", "popcnt", "cx16", "lahf_lm"}
LEVEL_3 = LEVEL_2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
LEVEL_4 = LEVEL_3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
FEATURES = {
    InstructionSet.AVX512: LEVEL_4 | {"avx512_vnni", "avx512vbmi"},
    InstructionSet.AVX2: LEVEL_3,
    InstructionSet.PORTABLE: set(),
}
LOAD = """
import sys
from ntx_gds import NtxError
from ntx_gds.native.library import load_library
try:
    load_library()
except NtxError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def checkout(tmp_path):
    """Returns a copy of the checkout, with its libraries."""
    for folder in ("ntx_gds", "kernels", "patches", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def python(checkout, *arguments):
    command = [sys.executable, *arguments]
    process = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert "Traceback" not in process.stderr, process.stderr
    return process


def test_the_instruction_sets_are_those_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    built = library.built_instruction_sets(platform.machine())
    expected = [each for each in built if FEATURES[each] <= flags]
    assert library.supported_instruction_sets() == expected


def test_the_default_is_the_best_library_and_each_is_loaded_once():
    supported = library.supported_instruction_sets()
    assert library.load_library() is library.load_library(supported[0])
    assert len({library.load_library(each)._handle for each in supported}) == len(supported)


def test_a_library_that_the_processor_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(NtxError, match="cannot run the avx2 kernels. Choose one of: portable"):
        library.load_library(InstructionSet.AVX2)


def test_a_moved_checkout_needs_no_build(checkout):
    assert python(checkout, "-c", LOAD).returncode == 0
    build = python(checkout, "-m", "tools.native")
    assert (build.returncode, build.stderr) == (0, "")


@pytest.mark.parametrize(
    "source", ["kernels/cpu/new.c", "kernels/cores/arithmetic.h", "tools/native/zig.py"]
)
def test_a_stale_library_is_refused(checkout, source):
    with open(checkout / source, "a") as file:
        file.write("\n")
    process = python(checkout, "-c", LOAD)
    assert process.returncode != 0
    assert "their sources have changed" in process.stderr
    assert f"pip install -e {checkout}" in process.stderr


def test_a_damaged_library_is_reported(checkout):
    for path in checkout.glob("ntx_gds/native/_lib/*.so"):
        path.write_text("damaged")
    process = python(checkout, "-c", LOAD)
    assert process.returncode != 0
    assert "Cannot load the CPU kernels" in process.stderr


@pytest.mark.parametrize("command", ["--help", "patch --help", "tokenize -m tiny.gguf -p hi"])
def test_commands_that_compute_nothing_need_no_library(checkout, command):
    shutil.rmtree(checkout / "ntx_gds/native/_lib")
    write_tiny(checkout / "tiny.gguf")
    process = python(checkout, "-m", "ntx_gds", *command.split())
    assert process.returncode == 0, process.stderr
