"""Tests how tools/start.py and tools/check.py set up a venv, without installing anything."""

import ast

import pytest

from ntx_gds.native.library import stale_libraries
from tools.dev import environment


@pytest.mark.parametrize(
    "path", ["start.py", "__init__.py", "dev/__init__.py", "dev/environment.py"]
)
def test_an_old_python_can_parse_the_setup_code(path):
    source = (environment.ROOT / "tools" / path).read_text()
    assert ast.parse(source, feature_version=(3, 7)).body


@pytest.mark.parametrize(
    ("version", "expected_extra", "expected_phrase"),
    [
        (0, "", "No NVIDIA driver"),
        (11_080, "", "11.8, but"),
        (12_040, "cu12", "12.4"),
        (13_000, "cu13", "13.0"),
    ],
)
def test_the_extra_follows_the_driver(version, expected_extra, expected_phrase):
    extra, reason = environment.cuda_extra(version)
    assert extra == expected_extra
    assert expected_phrase in reason
    assert extra in reason


class FakeInstaller:
    """Stands in for `python -m venv` and `python -m pip`, and records which of them ran."""

    def __init__(self, root):
        self.pyproject = root / "pyproject.toml"
        self.pip_status = 0
        self._venv = root / ".venv"
        self._steps = []

    def run(self, command):
        module = command[2]
        self._steps.append("clear" if "--clear" in command else module)
        programs = self._venv / "bin"
        programs.mkdir(parents=True, exist_ok=True)
        (programs / "python").touch()
        (programs / "pip").touch()
        return self.pip_status if module == "pip" else 0

    def prepare(self, extras):
        """Prepares the venv, and returns the steps that this took."""
        self._steps = []
        environment.prepare(self._venv, extras, reason="")
        return self._steps

    def rebuild_stale_kernels(self):
        """Rebuilds the kernels if they are stale, and returns the steps that this took."""
        self._steps = []
        environment.rebuild_stale_kernels(self._venv)
        return self._steps


@pytest.fixture
def installer(tmp_path, monkeypatch):
    fake = FakeInstaller(tmp_path)
    fake.pyproject.write_text("one")
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setattr(environment, "run", fake.run)
    return fake


def test_prepare_installs_only_after_a_change(installer):
    assert installer.prepare("cu12") == ["venv", "pip"]
    assert installer.prepare("cu12") == []
    installer.pyproject.write_text("two")
    assert installer.prepare("cu12") == ["pip"]
    assert installer.prepare("cu13") == ["clear", "pip"]


def test_a_failed_install_is_tried_again(installer):
    installer.pip_status = 1
    with pytest.raises(SystemExit, match="pip could not install"):
        installer.prepare("")
    installer.pip_status = 0
    assert installer.prepare("") == ["pip"]


def test_only_stale_kernels_are_built_again(installer, tmp_path):
    assert installer.rebuild_stale_kernels() == ["pip"]
    for path in stale_libraries(tmp_path).values():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert installer.rebuild_stale_kernels() == []

    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "new.c").touch()
    assert installer.rebuild_stale_kernels() == ["pip"]


def test_a_failed_rebuild_only_warns(installer, capsys):
    installer.pip_status = 1
    assert installer.rebuild_stale_kernels() == ["pip"]
    assert "warning: pip could not build the CPU kernels" in capsys.readouterr().err
