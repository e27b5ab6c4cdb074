import json
import os

import pytest
from typer.testing import CliRunner

from ntx_gds.cli import patch
from ntx_gds.errors import NtxError
from ntx_gds.system.patching import actions, journal
from ntx_gds.system.patching.machine import Machine
from tests.system.patching.systems import CONFIG, OVERRIDE, PFN, REFCOUNT, VERSION


def invoke(*arguments, answer=None):
    return CliRunner().invoke(
        patch.command, list(map(str, arguments)), input=answer, catch_exceptions=False
    )


@pytest.fixture
def on_paper(paper, monkeypatch):
    monkeypatch.setattr(patch, "Machine", lambda root: paper)
    return paper


def test_status_lists_every_recipe_on_an_empty_machine(tmp_path):
    recipes = json.loads(invoke("status", "--json", "--root", tmp_path).stdout)["recipes"]
    assert [(recipe["name"], recipe["state"]) for recipe in recipes] == [
        (name, "unavailable") for name in (PFN, CONFIG, REFCOUNT)
    ]
    assert list(recipes[0]) == ["name", "purpose", "versions", "state", "detail", "reboot_pending"]
    assert all("GeForce" in recipe["purpose"] for recipe in recipes)
    assert "no NVIDIA driver" in recipes[0]["detail"] and "No NVIDIA GPU" in recipes[1]["detail"]
    assert (
        "I/O-memory registration (cudaHostRegisterIoMemory), not cuFile"
        in invoke("status", "--root", tmp_path).stdout
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("recipe", [PFN, REFCOUNT, CONFIG])
def test_a_dry_run_shows_diff_risk_and_recovery_and_writes_nothing(on_paper, recipe):
    before = on_paper.snapshot()
    shown = invoke("apply", recipe, "--dry-run").stdout
    for part in (
        "\n@@ ",
        "Risk: ",
        "Recovery from a text console",
        f"-m ntx_gds patch revert {recipe}",
    ):
        assert part in shown
    assert recipe == CONFIG or (
        OVERRIDE in shown and f"dkms build --force nvidia-standin/{VERSION}" in shown
    )
    assert (on_paper.snapshot(), on_paper.exists(journal.FOLDER), on_paper.commands) == (
        before,
        False,
        [],
    )


@pytest.mark.parametrize("answer", [b"", b"\n", b"n\n", b"yesterday\n", b"\xff\n"])
def test_only_yes_confirms(on_paper, answer):
    with pytest.raises(NtxError, match="not confirmed.*--yes"):
        invoke("apply", CONFIG, answer=answer)
    assert not on_paper.exists(journal.FOLDER)


def test_json_is_alone_on_stdout(on_paper):
    result = invoke("apply", CONFIG, "--json", answer="y\n")
    assert list(json.loads(result.stdout)) == ["name", "changed", "detail", "diff"]
    assert result.stderr.index("Risk: ") < result.stderr.index("[y/N]")
    assert "p2pdma-config: applied, reboot pending" in invoke("status").stdout
    changed = [
        json.loads(invoke("revert", CONFIG, flag, "--json").stdout)["changed"]
        for flag in ("--dry-run", "--yes")
    ]
    assert changed == [False, True]


def test_foreign_text_stays_text(on_paper):
    on_paper.write("/etc/cufile.json", b"{} // \x1b[2J\xff")
    assert "\\x1b[2J\\udcff" in invoke("apply", CONFIG, "--dry-run").stdout
    on_paper.write("/etc/modprobe.d/zzz\x1b[2J.conf", "options nvme_core multipath=Y")
    assert "zzz\\x1b[2J.conf" in invoke("status").stdout


@pytest.mark.parametrize("action", ["apply", "revert"])
def test_bad_arguments(tmp_path, action):
    with pytest.raises(NtxError, match=f"no recipe called '../x'. Choose from {PFN}"):
        invoke(action, "../x", "--root", tmp_path)
    with pytest.raises(NtxError, match="not a folder"):
        invoke(action, PFN, "--root", tmp_path / "missing")


def test_only_the_real_root_needs_root(paper, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    actions._require_root(paper)
    with pytest.raises(NtxError, match="needs root.*sudo"):
        actions._require_root(Machine())
