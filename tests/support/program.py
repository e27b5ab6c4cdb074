"""Runs the command line as a user would."""

import json
import subprocess
import sys

import pytest

from ntx_gds.paths import shipped_dir
from tests.support.backends import make_backend

COMMAND = [sys.executable, "-m", "ntx_gds"]
ROOT = shipped_dir("kernels").parent

backends = pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def ntx(*arguments, backend="cpu", stdin="", succeeds=True):
    """Runs the program, and asserts that it succeeds or fails as expected, with no traceback."""
    if backend == "cuda":
        with make_backend("gpu"):  # This skips the test if there is no GPU.
            pass
    command = COMMAND + [str(argument) for argument in arguments]
    if backend:
        command += ["--backend", backend]
    result = subprocess.run(
        command, input=stdin, capture_output=True, text=True, cwd=ROOT, timeout=900
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == succeeds, result.stderr
    return result


def ntx_json(*arguments, **options):
    """Runs a command with --json, and returns the object that it prints."""
    result = ntx(*arguments, "--json", **options)
    return json.loads(result.stdout)


def generate(model, *arguments, **options):
    return ntx_json("generate", "-m", model, *arguments, **options)
