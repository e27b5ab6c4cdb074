"""The project as users get it: a wheel, a git URL, or a checkout and tools/start.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny import write_tiny
from tools.dev import environment
from tools.dev.environment import ROOT

SHIPPED = "from ntx_gds.paths import shipped; print(shipped('kernels')); print(shipped('patches'))"


def run(*command, cwd=None):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


@pytest.fixture(scope="module")
def clean_venv(tmp_path_factory):
    venv = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", venv)
    return venv


@pytest.fixture
def wheel(clean_venv, tmp_path):
    run(clean_venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", ROOT)
    return str(*(tmp_path / "dist").glob("*.whl"))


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
    kernels, patches = map(Path, run(programs / "python", "-c", SHIPPED, cwd=tmp_path).splitlines())
    assert (
        kernels.is_relative_to(clean_venv)
        and any(kernels.glob("*/*.cu"))
        and any(kernels.glob("quant/*.cuh"))
    )
    assert patches.is_relative_to(clean_venv) and files_in(patches)
    if source == "wheel":  # a git URL installs the last commit, which may lag the working tree
        assert (files_in(kernels), files_in(patches)) == (
            files_in(ROOT / "kernels"),
            files_in(ROOT / "patches"),
        )

    write_tiny(tmp_path / "tiny.gguf")
    arguments = (
        "generate",
        "-m",
        "tiny.gguf",
        "-p",
        "hi",
        "-n",
        "2",
        "-t",
        "0",
        "--backend",
        "cpu",
        "--json",
    )
    assert len(json.loads(run(programs / "ntx-gds", *arguments, cwd=tmp_path))["tokens"]) == 2


@pytest.mark.parametrize(
    ("version", "extra", "said"),
    [
        (0, "", "No NVIDIA driver"),
        (11_080, "", "11.8, but"),
        (12_040, "cu12", "12.4"),
        (13_000, "cu13", "13.0"),
    ],
)
def test_the_extra_follows_the_driver(version, extra, said):
    chosen, why = environment.cuda_extra(version)
    assert chosen == extra
    assert said in why and extra in why


class TestPrepare:
    @pytest.fixture(autouse=True)
    def recorded_commands(self, tmp_path, monkeypatch):
        self.venv, self.project, self.commands, self.pip_status = (
            tmp_path / ".venv",
            tmp_path / "pyproject.toml",
            [],
            0,
        )
        self.project.write_text("one")
        monkeypatch.setattr(environment, "ROOT", tmp_path)
        monkeypatch.setattr(environment, "run", self.record)

    def record(self, command):
        self.commands.append("clear" if "--clear" in command else command[2])
        (self.venv / "bin").mkdir(parents=True, exist_ok=True)
        for program in ("python", "pip"):
            (self.venv / "bin" / program).touch()
        return self.pip_status if command[2] == "pip" else 0

    def prepare(self, extras):
        self.commands.clear()
        environment.prepare(self.venv, extras, "")
        return self.commands

    def test_installs_only_after_a_change(self):
        assert self.prepare("cu12") == ["venv", "pip"]
        assert self.prepare("cu12") == []
        self.project.write_text("two")
        assert self.prepare("cu12") == ["pip"]
        assert self.prepare("cu13") == ["clear", "pip"]

    def test_a_failed_install_is_tried_again(self):
        self.pip_status = 1
        with pytest.raises(SystemExit, match="pip could not install"):
            self.prepare("")
        self.pip_status = 0
        assert self.prepare("") == ["pip"]
