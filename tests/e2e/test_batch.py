import json
import subprocess
import sys

import pytest

from tests.support.batch_jobs import rows, wait_for_rows, write_lines
from tests.support.program import ROOT, ntx

LINES = 96
REQUESTS = [
    {"prompt": f"The same start for all, then {n}:", "max_tokens": 4 + n % 9} for n in range(LINES)
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    fields = {"logprobs": 0, "temperature": 0}
    return write_lines(
        tmp_path_factory.mktemp("in") / "in.jsonl", [request | fields for request in REQUESTS]
    )


def test_a_killed_job_resumes_to_the_answers_of_the_cpu(
    model, source, reference, backend, tmp_path
):
    job = "batch", "-m", model, source, "-c", 256
    out = tmp_path / "out"
    (tmp_path / "pass").write_text("30")
    command = [
        sys.executable,
        "-m",
        "tests.support.gated",
        tmp_path,
        *job,
        "-o",
        out,
        "--max-seqs",
        4,
    ]
    with subprocess.Popen(
        [*map(str, command), "--backend", backend], cwd=ROOT, stderr=subprocess.PIPE
    ) as process:
        try:
            wait_for_rows(process, out, 4)
        finally:
            process.kill()
    kept = (written := out.read_bytes())[: written.rindex(b"\n") + 1]
    out.write_bytes(kept + b'{"id": "batch')

    resumed = ntx(*job, "-o", out, "--json", backend=backend)
    summary = json.loads(resumed.stdout)
    assert (summary["rows"], summary["failed"], summary["new_rows"]) == (
        LINES,
        0,
        LINES - kept.count(b"\n"),
    )
    assert out.read_bytes().startswith(kept) and 0 < summary["passes"] < 30
    assert (
        (summary["energy_wh"] is not None)
        == ("Wh per 1,000" in resumed.stderr)
        == (backend == "cuda")
    )
    for request, row in zip(REQUESTS, rows(out).values(), strict=True):
        answer = row["response"]["body"]["choices"][0]["logprobs"]
        tokens = reference.token_ids(answer["tokens"])
        reference.assert_greedy(
            request["prompt"], tokens, answer["token_logprobs"], request["max_tokens"]
        )


@pytest.mark.gpu
def test_the_energy_is_what_a_gpu_can_draw(model, tmp_path):
    """NVML's counter moves only about ten times a second, so the job takes thousands of passes."""
    source = write_lines(
        tmp_path / "in.jsonl", [{"prompt": str(n), "max_tokens": 200} for n in range(24)]
    )
    job = (
        "batch",
        "-m",
        model,
        source,
        "-o",
        tmp_path / "out",
        "--max-seqs",
        1,
        "--draft",
        "none",
        "--json",
    )
    summary = json.loads(ntx(*job, backend="cuda").stdout)
    assert (
        summary["completion_tokens"] == 4800
        and 1 < 3600 * summary["energy_wh"] / summary["seconds"] < 2000
    )
