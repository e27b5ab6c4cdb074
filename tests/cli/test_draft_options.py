"""Tests --draft, --tree-nodes and --skip-layers from the command line."""

import json
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.modelfile.identity import sample_spans
from ntx_gds.speculative.vocab_check import check_same_tokens
from tests.support.architectures import write
from tests.support.program import backends, generate, ntx, ntx_json
from tests.support.tiny import VOCAB, write_tiny

pytestmark = pytest.mark.slow


def test_lookup_is_on_for_streamed_models_only(tmp_path):
    bias = np.where(np.arange(VOCAB) == ord("a"), 99.0, 0.0)
    model = write_tiny(tmp_path / "a.gguf", layers=8, extra={"output.bias": bias})
    too_little_vram = ntx_json("plan", "-m", model, "-c", 256)["vram_bytes"] * 3 // 4
    flags = ["-c", 256, "-p", "a" * 40, "--raw", "-n", 60]

    resident = generate(model, *flags)
    undrafted = generate(model, *flags, "--vram", too_little_vram, "--draft", "none")
    streamed = generate(model, *flags, "--vram", too_little_vram)
    assert resident["text"] == undrafted["text"] == streamed["text"] == "a" * 60
    assert resident["stats"]["tokens_per_pass"] <= 1
    assert undrafted["stats"]["tokens_per_pass"] <= 1
    assert streamed["stats"]["tokens_per_pass"] > 1


@backends
def test_a_draft_is_planned_run_and_timed(models, backend):
    flags = ["-m", models["target"], "-c", 128, "--draft", models["close"], "--tree-nodes", 40]
    plan = ntx_json("plan", *flags, backend=backend)
    assert plan["draft_bytes"] > models["close"].stat().st_size // 2
    assert plan["drafter"] == "model"
    assert plan["draft"]["decode_tok_s"] > 0

    result = ntx("generate", *flags, "-p", "x", "-n", 9, backend=backend)
    assert "tokens a pass" in result.stderr

    [cycle] = ntx_json("bench", *flags, "-p", 0, "-n", 0, backend=backend)["results"]
    assert cycle["test"] == "cycle"
    assert cycle["tok_s"] * cycle["pass_s"] == pytest.approx(8)


def test_plan_says_when_auto_takes_the_mtp_layer(tmp_path):
    flags = ["-m", write(tmp_path, "qwen35"), "-c", 128]
    assert "--draft auto takes the multi-token-prediction layer" in ntx("plan", *flags).stdout
    assert ntx_json("plan", *flags)["drafter"] == "mtp"
    assert ntx_json("plan", *flags, "--draft", "none")["drafter"] == "none"


def test_skipping_every_layer_with_attention_is_refused(tmp_path):
    model = write(tmp_path, "qwen35", changes={"layers": 5, "full_attention_interval": 3})
    refusal = ntx("generate", "-m", model, "-p", "x", "--skip-layers", 0, succeeds=False)
    assert "would drop every layer that has attention" in refusal.stderr


def test_a_draft_that_does_not_fit_is_refused_with_a_budget_that_works(models):
    flags = ["-p", "x", "-n", 4, "-c", 128, "--draft", models["close"]]
    refusal = ntx("generate", "-m", models["target"], *flags, "--vram", "1MiB", succeeds=False)
    advice = re.search(r"the draft, which must be resident.*Use --vram (\d+)MiB", refusal.stderr)
    min_mib = int(advice[1])
    answer = generate(models["target"], *flags, "--vram", f"{min_mib}MiB")
    assert answer["stats"]["peak_vram_bytes"] <= min_mib << 20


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
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_token_ids_must_agree_apart_from_placeholders(models, tmp_path):
    target = open_gguf(models["target"])
    tokens = target.strings("tokenizer.ggml.tokens")

    def write_draft(texts):
        metadata = {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": None}
        return write_tiny(tmp_path / "draft.gguf", layers=1, metadata=metadata)

    padded = write_draft([*tokens[:-1], "<|reserved_special_token_7|>", "[PAD300]"])
    check_same_tokens(target, open_gguf(padded))

    longer = write_draft([*tokens, "more"])
    with pytest.raises(NtxError, match="301 tokens and the model 300"):
        check_same_tokens(target, open_gguf(longer))

    swapped = write_draft([tokens[1], tokens[0], *tokens[2:]])
    refusal = ntx("generate", "-m", target.path, "-p", "x", "--draft", swapped, succeeds=False)
    assert "other token ids" in refusal.stderr


def corrupt_tensor(model, name):
    """Writes NaNs between a tensor's samples, so that cached measurements stay valid."""
    tensor = open_gguf(model).tensors[name]
    first, middle, _ = sample_spans(tensor.offset, tensor.nbytes)
    start = first.offset + first.nbytes
    with model.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * (middle.offset - start))


@backends
def test_skipping_drops_only_idle_middle_layers_and_never_reads_them_again(tmp_path, backend):
    zeroed = {}
    for layer in (0, 3):
        zeroed[f"blk.{layer}.attn_output.weight"] = np.zeros((256, 256))
        zeroed[f"blk.{layer}.ffn_down.weight"] = np.zeros((256, 512))
    model = write_tiny(tmp_path / "m.gguf", layers=8, types=Type.Q8_0, extra=zeroed)
    command = ["generate", "-m", model, "-p", "x", "-n", 6, "-t", 0]

    skipped = ntx(*command, "--skip-layers", 0.999, "--json", backend=backend)
    logprobs = json.loads(skipped.stdout)["logprobs"]
    assert "drops 1 of 8 layers (3)" in " ".join(skipped.stderr.split())
    assert logprobs == ntx_json(*command, backend=backend)["logprobs"]
    assert "drops 4 of 8" in ntx(*command, "--skip-layers", 0, backend=backend).stderr

    corrupt_tensor(model, "blk.3.ffn_down.weight")
    again = ntx_json(*command, "--skip-layers", 0.999, backend=backend)
    assert again["logprobs"] == logprobs
    assert "not finite" in ntx(*command, backend=backend, succeeds=False).stderr
