"""Mixtures from the command line."""

import json
import shutil

import pytest

from tests.support.batch_jobs import texts
from tests.support.program import ntx

SMALL = "-c", 64, "--vram", "3MiB", "--ram", "1MiB"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ntx-gds" / "experts"


def generate(model, *flags):
    return json.loads(
        ntx("generate", "-m", model, "-p", "Hi", "--raw", "-t", 0, "-n", 4, "--json", *flags).stdout
    )


def test_stats_and_the_warm_start(moe, cache):
    cold, warm, resident = generate(moe, *SMALL), generate(moe, *SMALL), generate(moe)
    assert cold["logprobs"] == warm["logprobs"] == resident["logprobs"]
    assert warm["stats"]["disk_bytes"] < cold["stats"]["disk_bytes"]
    assert 0 < cold["stats"]["expert_hit_rate"] <= 1
    assert (resident["stats"]["expert_hit_rate"], resident["stats"]["expert_ram_hit_rate"]) == (
        1,
        None,
    )

    [path] = cache.iterdir()
    saved = json.loads(path.read_text())
    negative = saved | {"counts": {name: [-1.0, *row[1:]] for name, row in saved["counts"].items()}}
    short = saved | {"counts": {name: row[1:] for name, row in saved["counts"].items()}}
    for damaged in (
        '{"model": ',
        "[" * 100_000,
        *map(json.dumps, (saved | {"model": "other"}, negative, short)),
    ):
        path.write_text(damaged)
        assert generate(moe, *SMALL)["stats"]["disk_bytes"] == cold["stats"]["disk_bytes"]


def test_drafts_and_mirrors_change_no_token(moe, tmp_path):
    plain, copy = generate(moe, "-n", 24)["tokens"], shutil.copytree(moe.parent, tmp_path / "copy")
    for flags in (
        ("--draft", moe, "--tree-nodes", 8),
        ("--draft", "lookup"),
        (*SMALL, "--mirror", copy),
    ):
        assert generate(moe, "-n", 24, *flags)["tokens"] == plain
    assert (
        "cannot copy"
        in ntx("generate", "-m", moe, "-p", "Hi", "--draft", "self", succeeds=False).stderr
    )


def test_plan_states_the_hit_rate_that_it_assumes(moe):
    plan = json.loads(ntx("plan", "-m", moe, *SMALL, "--json").stdout)
    assert (
        all(plan["weight_bytes"].values())
        and 0 < plan["expert_hit_rate"] < 1
        and plan["pass_s"]["disk"] > 0
    )
    assert (
        f"assumed to serve {plan['expert_hit_rate']:.0%}" in ntx("plan", "-m", moe, *SMALL).stdout
    )


def test_bench_starts_cold_and_saves_nothing(moe, cache):
    result = ntx("bench", "-m", moe, *SMALL, "-p", 0, "-n", 16, "-r", 1, "--json")
    [decode] = json.loads(result.stdout)["results"]
    assert (
        0 < decode["expert_hit_rate"] < 1
        and 0 < decode["expert_ram_hit_rate"] < 1
        and not cache.exists()
    )


def test_batch_answers_as_generate_does(moe, tmp_path):
    (source := tmp_path / "in.txt").write_text("Hi\nSomething else\nA third\n")
    ntx(
        "batch",
        source,
        "-o",
        out := tmp_path / "out.jsonl",
        "-m",
        moe,
        *SMALL,
        "--raw",
        "-t",
        0,
        "-n",
        4,
    )
    answers = texts(out)
    assert len(answers) == 3 and generate(moe)["text"] == answers[1]
