"""Each command shows the bytes that the cores took. Here every pass counts a made-up amount."""

import json

import pytest
from typer.testing import CliRunner

from ntx_gds import runtime
from ntx_gds.cli.app import build_app
from ntx_gds.runner.model_runner import ModelRunner
from tests.support.tiny import write_tiny

PASS_BYTES = 1024


@pytest.fixture
def run(tmp_path, monkeypatch):
    model = write_tiny(tmp_path / "model.gguf", layers=1)
    real_open_backend = runtime.open_backend
    real_forward = ModelRunner.forward

    def open_backend(*arguments):
        backend = real_open_backend(*arguments)
        backend.worker_cpus = [0, 1]
        return backend

    def forward(runner, *arguments, **options):
        runner.weights.traffic.cpu_bytes += PASS_BYTES
        return real_forward(runner, *arguments, **options)

    def run_command(*arguments):
        words = [*map(str, arguments), "-m", str(model), "--backend", "cpu"]
        return CliRunner().invoke(build_app(words), words, catch_exceptions=False)

    monkeypatch.setattr(runtime, "open_backend", open_backend)
    monkeypatch.setattr(ModelRunner, "forward", forward)
    return run_command


def test_generate(run):
    command = ["generate", "-p", "x", "-n", 4, "--seed", 7]
    stats = json.loads(run(*command, "--json").stdout)["stats"]
    assert stats["cpu_bytes"] == 4 * PASS_BYTES
    assert stats["cpu_threads"] == 2
    assert "cpu     4.0 KiB computed in RAM" in run(*command).stderr


def test_bench(run):
    command = ["bench", "-p", 0, "-n", 4, "-r", 1]
    [decode] = json.loads(run(*command, "--json").stdout)["results"]
    assert decode["cpu_bytes"] == PASS_BYTES
    assert "the CPU computed 1.0 KiB a pass" in run(*command).stdout


def test_batch(run, tmp_path):
    source = tmp_path / "in.txt"
    source.write_text("one\ntwo\n")
    result = run("batch", source, "-o", tmp_path / "out", "-n", 4, "--json")
    summary = json.loads(result.stdout)
    assert summary["cpu_bytes"] == summary["passes"] * PASS_BYTES > 0
