import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.program import COMMAND, ROOT, backends, generate, ntx
from tests.support.tiny import write_tiny


def always_says(path, token):
    """A model whose likeliest token is always this one."""
    bias = np.where(np.arange(300) == token, 99.0, 0.0)
    return write_tiny(path, layers=1, extra={"output.bias": bias})


def test_the_default_model_answers(smol_q8):
    result = ntx("generate", "-p", "What is the capital of France?", "-t", 0, "-n", 8, backend=None)
    assert "Paris" in result.stdout and "tok/s" in result.stderr


def test_a_real_model_runs_from_all_three_tiers(smol_q4km):
    common = (
        smol_q4km,
        "-p",
        "What is the capital of France?",
        "-t",
        0,
        "-n",
        3,
        "-c",
        512,
        "--draft",
        "none",
    )
    resident, streamed = generate(*common), generate(*common, "--vram", "96MiB", "--ram", "8MiB")
    assert (streamed["text"], streamed["logprobs"]) == ("The capital of", resident["logprobs"])
    stats = streamed["stats"]
    assert (
        stats["ram_bytes"] > 0 and stats["disk_bytes"] > 0 and stats["peak_vram_bytes"] <= 96 << 20
    )
    assert resident["stats"]["ram_bytes"] == resident["stats"]["disk_bytes"] == 0


@backends
def test_generate(tiny, tmp_path, backend):
    (tmp_path / "prompt").write_bytes(b"one\r\ntwo\n")
    common = "-n", 12, "--seed", 7
    answer = generate(tiny, "-p", "one\r\ntwo\n", *common, backend=backend)
    assert len(answer["tokens"]) == len(answer["logprobs"]) == 12 and max(answer["logprobs"]) <= 0
    assert (answer["finish_reason"], answer["stats"]["decode_passes"]) == ("length", 11)
    assert (
        generate(tiny, "-f", tmp_path / "prompt", *common, backend=backend)["logprobs"]
        == answer["logprobs"]
    )
    assert (
        generate(tiny, *common, stdin="one\r\ntwo\n", backend=backend)["logprobs"]
        == answer["logprobs"]
    )


def test_how_answers_end(tmp_path):
    model = always_says(tmp_path / "a.gguf", ord("a"))
    assert ntx("generate", "-m", model, "-p", "x", "-n", 3).stdout == "aaa\n"
    stopped = generate(model, "-p", "x", "--stop", "aa")
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    full = ntx("generate", "-m", model, "-p", "x", "--raw", "-c", 5)
    assert full.stdout == "aaaa\n" and "context of 5 is full" in full.stderr
    ended = generate(always_says(tmp_path / "eos.gguf", 299), "-p", "x")
    assert (ended["tokens"], ended["finish_reason"]) == ([], "stop")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "word " * 50, "-c", 32], "context of 32"),
        (["-p", ""], "prompt is empty"),
        (["-p", "x", "--vram", "much"], "--vram 'much' is not a size"),
        (["-p", "x", "--top-p", 2], "--top-p 2.0 is out of range"),
        (["-p", "x", "-t", "nan"], "--temperature nan"),
        (["-p", "x", "-c", 10**12], "context of 1000000000000"),
        (["-p", "x", "--io", "gds"], "--io gds needs"),
        (["-p", "x", "--raw", "--system", "y"], "--system"),
    ],
)
def test_bad_input_gets_one_line(tiny, arguments, message):
    result = ntx("generate", "-m", tiny, *arguments, succeeds=False)
    assert message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout


@backends
def test_the_budget_that_an_error_names_works(tiny, backend):
    refusal = ntx(
        "generate", "-m", tiny, "-p", "x", "--vram", "1MiB", backend=backend, succeeds=False
    ).stderr
    least = int(re.search(r"Use --vram (\d+)MiB", refusal)[1])
    if backend == "cuda":
        least += 64  # the context is measured, and other tests share the GPU
    stats = generate(tiny, "-p", "x", "-n", 2, "--vram", f"{least}MiB", backend=backend)["stats"]
    assert stats["peak_vram_bytes"] <= least << 20


@backends
@pytest.mark.parametrize("how", ["interrupt", "close"])
def test_ctrl_c_and_a_closed_pipe_end_cleanly(tmp_path, backend, how):
    model = always_says(tmp_path / "a.gguf", ord("a"))
    ntx("generate", "-m", model, "-p", "x", "-n", 2, backend=backend)
    command = [
        *COMMAND,
        "generate",
        "-m",
        model,
        "-p",
        "x",
        "-c",
        "100000",
        "--ram",
        "0",
        "--backend",
        backend,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT
    ) as process:
        assert process.stdout.read(2) == b"aa"
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert not re.search(b"Traceback|Exception|error", process.stderr.read())
        assert process.wait(60) == (130 if how == "interrupt" else 141)


def test_a_model_cannot_drive_the_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [
        *COMMAND,
        "generate",
        "-m",
        always_says(tmp_path / "m.gguf", 27),
        "-p",
        "x",
        "-n",
        "1",
    ]
    subprocess.run(command, stdout=theirs, stderr=subprocess.DEVNULL, cwd=ROOT, check=True)
    assert os.read(ours, 99).strip() == rb"\x1b"


@backends
def test_plan_and_bench(tiny, backend):
    plan = json.loads(ntx("plan", "-m", tiny, "--json", backend=backend).stdout)
    assert (plan["bottleneck"], plan["weight_bytes"]["disk"]) == ("compute", 0) and plan[
        "decode_tok_s"
    ] > 0
    assert "resident weights" in ntx("plan", "-m", tiny, backend=backend).stdout
    common = "bench", "-m", tiny, "-p", "5,9", "-n", 3, "-r", 1
    results = json.loads(ntx(*common, "--json", backend=backend).stdout)["results"]
    assert [(row["test"], row["tokens"]) for row in results] == [
        ("prefill", 5),
        ("prefill", 9),
        ("decode", 3),
    ]
    smaller = ["--vram", plan["vram_bytes"] - (1 << 20), "--ram", 0] if backend == "cpu" else []
    table = ntx(*common, *smaller, backend=backend).stdout
    assert all(row["logits_hash"] in table for row in results)
    assert plan["full_context_tok_s"] == plan["decode_tok_s"]


def test_only_the_cuda_backend_and_the_probe_import_cuda():
    for path in (ROOT / "ntx_gds").rglob("*.py"):
        if re.search(
            r"^\s*(import|from) (cuda|cupy|kvikio|torch)\b", path.read_text(), re.MULTILINE
        ):
            assert path.parent.name == "cuda" or path.name == "probe_worker.py"
    check = "import sys, ntx_gds.cli.generate; sys.exit('cuda.bindings' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0
