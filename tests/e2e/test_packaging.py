"""Installs the project as users do, from a wheel and from a git URL, and runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny import write_tiny
from tools.dev.environment import ROOT

pytestmark = pytest.mark.slow

PRINT_SHIPPED_FOLDERS = """
from ntx_gds.paths import shipped_dir
print(shipped_dir('kernels'))
print(shipped_dir('patches'))
"""


def run(*command, cwd=None):
    """Runs a command without PYTHONPATH, which could lead to the checkout. Returns its stdout."""
    environment = dict(os.environ)
    environment.pop("PYTHONPATH", None)
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def files_in(folder):
    files = set()
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            files.add(path.relative_to(folder))
    return files


@pytest.fixture(scope="module")
def clean_venv(tmp_path_factory):
    venv = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", venv)
    return venv


@pytest.fixture
def wheel(clean_venv, tmp_path):
    dist = tmp_path / "dist"
    run(clean_venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", dist, ROOT)
    [path] = dist.glob("*.whl")
    return str(path)


@pytest.fixture
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the project is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_copy_runs_outside_the_checkout(source, clean_venv, tmp_path, request):
    programs = clean_venv / "bin"
    run(programs / "pip", "uninstall", "--yes", "ntx-gds")
    run(programs / "pip", "install", "--no-compile", request.getfixturevalue(source))

    folders = run(programs / "python", "-c", PRINT_SHIPPED_FOLDERS, cwd=tmp_path)
    kernels, patches = map(Path, folders.splitlines())
    assert kernels.is_relative_to(clean_venv)
    assert any(kernels.glob("*/*.cu"))
    assert any(kernels.glob("quant/*.cuh"))
    assert patches.is_relative_to(clean_venv)
    assert files_in(patches)
    if source == "wheel":  # A git URL installs the last commit, which may lag the working tree.
        assert files_in(kernels) == files_in(ROOT / "kernels")
        assert files_in(patches) == files_in(ROOT / "patches")

    write_tiny(tmp_path / "tiny.gguf")
    command = [programs / "ntx-gds", "generate", "-m", "tiny.gguf", "-p", "hi"]
    command += ["-n", "2", "-t", "0", "--backend", "cpu", "--json"]
    answer = json.loads(run(*command, cwd=tmp_path))
    assert len(answer["tokens"]) == 2
