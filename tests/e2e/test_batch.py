"""Runs `ntx-gds batch` from end to end."""

import json
import subprocess
import sys

import pytest

from tests.support.batch_jobs import rows, wait_for_rows, write_lines
from tests.support.program import ROOT, ntx

pytestmark = pytest.mark.slow

NUM_REQUESTS = 96
REQUESTS = [
    {
        "prompt": f"The same start for all, then {index}:",
        "max_tokens": 4 + index % 9,
        "logprobs": 0,
        "temperature": 0,
    }
    for index in range(NUM_REQUESTS)
]


def kill_midway(job, out, gate_folder, backend):
    """Starts a job that stalls after 30 passes, and kills it once it has written some rows."""
    (gate_folder / "pass").write_text("30")
    command = [sys.executable, "-m", "tests.support.gated", gate_folder, *job]
    command += ["--max-seqs", 4, "--backend", backend]
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stderr=subprocess.PIPE) as process:
        try:
            wait_for_rows(process, out, 4)
        finally:
            process.kill()


def test_a_killed_job_resumes_to_the_answers_of_the_cpu(model, reference, backend, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", REQUESTS)
    out = tmp_path / "out"
    job = ["batch", "-m", model, source, "-c", 256, "-o", out]
    kill_midway(job, out, tmp_path, backend)
    # End the output with half a line, as if the kill had come during a write.
    written = out.read_bytes()
    whole_lines = written[: written.rindex(b"\n") + 1]
    out.write_bytes(whole_lines + b'{"id": "batch')

    resumed = ntx(*job, "--json", backend=backend)

    summary = json.loads(resumed.stdout)
    assert summary["rows"] == NUM_REQUESTS
    assert summary["failed"] == 0
    assert summary["new_rows"] == NUM_REQUESTS - whole_lines.count(b"\n")
    assert 0 < summary["passes"] < 30
    assert out.read_bytes().startswith(whole_lines)

    measures_energy = backend == "cuda"
    assert (summary["energy_wh"] is not None) == measures_energy
    assert ("Wh per 1,000" in resumed.stderr) == measures_energy

    for request, row in zip(REQUESTS, rows(out).values(), strict=True):
        logprobs = row["response"]["body"]["choices"][0]["logprobs"]
        tokens = reference.token_ids(logprobs["tokens"])
        reference.assert_greedy(
            request["prompt"], tokens, logprobs["token_logprobs"], request["max_tokens"]
        )


@pytest.mark.gpu
def test_the_energy_is_what_a_gpu_can_draw(model, tmp_path):
    """NVML's counter moves only about ten times a second, so the job takes thousands of passes."""
    requests = [{"prompt": str(index), "max_tokens": 200} for index in range(24)]
    source = write_lines(tmp_path / "in.jsonl", requests)
    job = ["batch", "-m", model, source, "-o", tmp_path / "out"]

    result = ntx(*job, "--max-seqs", 1, "--draft", "none", "--json", backend="cuda")

    summary = json.loads(result.stdout)
    assert summary["completion_tokens"] == 4800
    watts = 3600 * summary["energy_wh"] / summary["seconds"]
    assert 1 < watts < 2000
