import json
import os
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.speculative.vocab_check import check_same_tokens
from tests.support.program import backends, generate, ntx
from tests.support.tiny import write_tiny


def plan(model, *arguments, **how):
    return json.loads(ntx("plan", "-m", model, "--json", *arguments, **how).stdout)


def test_lookup_is_on_for_streamed_models_only(tmp_path):
    bias = np.where(np.arange(300) == ord("a"), 99.0, 0.0)
    common = write_tiny(tmp_path / "a.gguf", layers=8, extra={"output.bias": bias}), "-c", 256
    streamed, ask = (
        ("--vram", plan(*common)["vram_bytes"] * 3 // 4),
        ("-p", "a" * 40, "--raw", "-n", 60),
    )
    runs = [
        generate(*common, *ask, *more) for more in ((), (*streamed, "--draft", "none"), streamed)
    ]
    assert {run["text"] for run in runs} == {"a" * 60}
    assert [run["stats"]["tokens_per_pass"] > 1 for run in runs] == [False, False, True]


@backends
def test_a_draft_is_planned_run_and_timed(models, backend):
    common = models["target"], "-c", 128, "--draft", models["close"], "--tree-nodes", 40
    planned = plan(*common, backend=backend)
    assert (
        planned["draft_bytes"] > models["close"].stat().st_size // 2
        and planned["draft"]["decode_tok_s"] > 0
    )
    assert (
        "tokens a pass"
        in ntx("generate", "-m", *common, "-p", "x", "-n", 9, backend=backend).stderr
    )
    (cycle,) = json.loads(
        ntx("bench", "-m", *common, "-p", 0, "-n", 0, "--json", backend=backend).stdout
    )["results"]
    assert cycle["test"] == "cycle" and cycle["tok_s"] * cycle["pass_s"] == pytest.approx(8)


def test_a_draft_that_does_not_fit_is_refused_with_a_budget_that_works(models):
    common = "-p", "x", "-n", 4, "-c", 128, "--draft", models["close"]
    refusal = ntx(
        "generate", "-m", models["target"], *common, "--vram", "1MiB", succeeds=False
    ).stderr
    least = int(re.search(r"the draft, which must be resident.*Use --vram (\d+)MiB", refusal)[1])
    assert (
        generate(models["target"], *common, "--vram", f"{least}MiB")["stats"]["peak_vram_bytes"]
        <= least << 20
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--draft", "slef"], "--draft takes a model, self, mtp, lookup or none"),
        (["--tree-nodes", 5000], "--tree-nodes 5000 is out of range"),
        (["--tree-nodes", 8, "--draft", "none"], "there is no draft"),
        (["--skip-layers", "nan"], "not a cosine similarity"),
    ],
)
def test_bad_options_get_one_line(models, arguments, message):
    result = ntx("generate", "-m", models["target"], "-p", "x", *arguments, succeeds=False)
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_token_ids_must_agree_apart_from_placeholders(models, tmp_path):
    target = open_gguf(models["target"])
    tokens = target.strings("tokenizer.ggml.tokens")

    def draft(texts):
        keys = {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": None}
        return write_tiny(tmp_path / "draft.gguf", layers=1, metadata=keys)

    check_same_tokens(
        target, open_gguf(draft([*tokens[:-1], "<|reserved_special_token_7|>", "[PAD300]"]))
    )
    with pytest.raises(NtxError, match="301 tokens and the model 300"):
        check_same_tokens(target, open_gguf(draft([*tokens, "more"])))
    swapped = draft([tokens[1], tokens[0], *tokens[2:]])
    assert (
        "other token ids"
        in ntx("generate", "-m", target.path, "-p", "x", "--draft", swapped, succeeds=False).stderr
    )


@backends
def test_skipping_drops_only_idle_middle_layers_and_never_reads_them_again(tmp_path, backend):
    idle = {
        f"blk.{n}.{name}.weight": np.zeros((256, size))
        for n in (0, 3)
        for name, size in (("attn_output", 256), ("ffn_down", 512))
    }
    model = write_tiny(tmp_path / "m.gguf", layers=8, types=Type.Q8_0, extra=idle)
    common = "-p", "x", "-n", 6, "-t", 0
    first = ntx("generate", "-m", model, *common, "--skip-layers", 0.999, "--json", backend=backend)
    assert "drops 1 of 8 layers (3)" in " ".join(first.stderr.split())
    assert (
        json.loads(first.stdout)["logprobs"]
        == generate(model, *common, backend=backend)["logprobs"]
    )
    assert (
        "drops 4 of 8"
        in ntx("generate", "-m", model, *common, "--skip-layers", 0, backend=backend).stderr
    )

    stamp, dropped = model.stat(), open_gguf(model).tensors["blk.3.ffn_down.weight"]
    with model.open("r+b") as file:
        file.seek(dropped.offset)
        file.write(b"\xff" * dropped.nbytes)
    os.utime(model, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    again = generate(model, *common, "--skip-layers", 0.999, backend=backend)
    assert again["logprobs"] == json.loads(first.stdout)["logprobs"]
