"""Runs the command line as a user would."""

import json
import subprocess
import sys

import pytest

from ntx_gds.paths import shipped
from tests.support.backends import make_backend

COMMAND = [sys.executable, "-m", "ntx_gds"]
ROOT = shipped("kernels").parent


def ntx(*arguments, backend="cpu", stdin="", succeeds=True):
    if backend == "cuda":
        with make_backend("gpu"):  # skips without one
            pass
    command = [*COMMAND, *map(str, arguments), *(["--backend", backend] if backend else [])]
    result = subprocess.run(
        command, input=stdin, capture_output=True, text=True, cwd=ROOT, timeout=900
    )
    assert "Traceback" not in result.stderr and (result.returncode == 0) == succeeds, result.stderr
    return result


backends = pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def generate(model, *arguments, **how):
    return json.loads(ntx("generate", "-m", model, "--json", *arguments, **how).stdout)
