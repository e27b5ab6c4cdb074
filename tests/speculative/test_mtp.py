"""These tests compare the MTP drafter with the multi-token prediction layer of transformers."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from ntx_gds.report import Reporter
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.architectures import VARIANTS, steady, write
from tests.support.backends import (
    load,
    load_with_speculator,
    max_relative_error,
    random_tokens,
    run,
)
from tests.support.converted import RECIPES, converted_file
from tests.support.draft_spies import record_draft_logits
from tests.support.requests import make_requests
from tests.support.tiny import VOCAB, write_tiny
from tests.support.twins import filled, qwen_values, read_layers, translate, twin

# This maps GGUF's names for the MTP layer's own tensors to those of transformers.
HF_NAMES = {
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "shared_head_norm": "post_norm",
}


class ReferenceMtp:
    """Runs a file's model and its MTP layer in transformers."""

    def __init__(self, path, shape):
        self._model = twin(path, shape)
        self._is_qwen = "qwen" in shape.arch
        tensors = read_layers(path)[shape.layers]
        state = {f"mtp_block.{name}": values for name, values in translate(tensors, shape).items()}
        for gguf_name, hf_name in HF_NAMES.items():
            name = f"nextn.{gguf_name}.weight"
            values = tensors[name]
            if self._is_qwen:
                values = qwen_values(name, values, shape)
            state[f"{hf_name}.weight"] = values

        decoder = self._model.model
        last = shape.layers - 1
        layer = MtpLayer(self._model.config, type(decoder.layers[last]), type(decoder.norm), last)
        self._layer = filled(layer, state)

    def logits(self, token_ids, draft_tokens):
        """Returns the logits for the draft token that follows the text and `draft_tokens`."""
        decoder = self._model.model
        hidden = decoder(torch.tensor([token_ids[:-1]])).last_hidden_state
        for depth in range(len(draft_tokens) + 1):
            next_tokens = token_ids[1:] + draft_tokens[:depth]
            length = len(next_tokens)
            embedded = decoder.embed_tokens(torch.tensor([next_tokens]))
            positions = torch.arange(length)[None]
            causal_mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            rope_positions = positions.expand(3, 1, -1) if self._is_qwen else positions
            rope = decoder.rotary_emb(hidden, rope_positions)
            output = self._layer(embedded, hidden, rope, causal_mask, positions, None)[:, -1:]
            hidden = torch.cat([hidden, output], dim=1)
        return self._model.lm_head(output)[0, 0].numpy()


class ReferenceStreamsMtp:
    """States the MTP layer of Qwen3.8-Flash-Next as llama.cpp f5e6915 computes it.

    transformers has no such layer. So this joins its inputs itself, and puts the result into a
    transformers model whose only layer and final mixer have the checkpoint's MTP tensors.
    """

    def __init__(self, recipe, folder):
        self._model = recipe.build()
        recipe.save(folder)
        self._tensors = load_file(folder / "model.safetensors")
        as_model = {
            name.replace("mtp.", "model."): tensor
            for name, tensor in self._tensors.items()
            if name.startswith(("mtp.layers.", "mtp.hyper", "model.embed_tokens.", "lm_head."))
        }
        save_file(as_model, folder / "model.safetensors", {"format": "pt"})
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
        model_class = type(self._model)
        config = model_class.config_class(**recipe.config | one_layer, vocab_size=VOCAB)
        config.save_pretrained(folder)
        self._draft = model_class.from_pretrained(folder, attn_implementation="eager")

    @torch.no_grad()
    def logits(self, token_ids, draft_tokens):
        hidden, _ = self._run(self._model, token_ids[:-1])
        for depth in range(len(draft_tokens) + 1):
            next_tokens = token_ids[1:] + draft_tokens[:depth]
            embedded = self._model.model.embed_tokens(torch.tensor([next_tokens]))
            streams = hidden.unflatten(-1, (-1, embedded.shape[-1]))
            joined = self._project("embedding", embedded[:, :, None])
            joined = (joined + self._project("hidden", streams)).flatten(-2)
            output, logits = self._run(self._draft, next_tokens, joined)
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return logits[0, -1].numpy()

    def _project(self, name, streams):
        weight = 1 + self._tensors[f"mtp.pre_fc_norm_{name}.weight"].view(streams.shape[-2:])
        normed = torch.rms_norm(streams, streams.shape[-1:], eps=self._model.config.rms_norm_eps)
        return normed * weight @ self._tensors[f"mtp.fc_{name}.weight"].T

    def _run(self, model, tokens, streams=None):
        """Returns the last layer's streams, and the logits. `streams` replace the embeddings."""
        outputs = []
        layers = model.model.layers
        with ExitStack() as hooks:
            hooks.enter_context(layers[-1].register_forward_hook(lambda *io: outputs.append(io[2])))
            if streams is not None:
                hooks.enter_context(
                    layers[0].register_forward_pre_hook(lambda _, args: (streams, *args[1:]))
                )
            logits = model(torch.tensor([tokens]), use_cache=False).logits
        return outputs[0], logits


@pytest.mark.slow
def test_draft_logits_over_several_streams_equal_llama_cpps_graph(tmp_path, monkeypatch):
    name = "qwen4exp-untied"
    reference = ReferenceStreamsMtp(RECIPES[name], tmp_path)
    assert_drafts_equal(reference, converted_file(name), monkeypatch)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "glm4moe", "deepseek2"])
def test_draft_logits_equal_transformers_at_every_level_and_after_accepted_tokens(
    tmp_path, monkeypatch, name
):
    shape = replace(steady(name), with_mtp=True)
    path = write_tiny(tmp_path / "m.gguf", shape)
    assert_drafts_equal(ReferenceMtp(path, shape), path, monkeypatch)


def assert_drafts_equal(reference, path, monkeypatch):
    prompt = random_tokens(30)
    (plain,) = make_requests(path, [prompt], 12)
    with load(path) as runner:
        EngineLoop(runner, None, Reporter()).complete([plain])

    def draft_the_right_token(logits):
        position = len(logits.token_ids) + len(logits.path)
        if position >= len(plain.token_ids):
            return None
        right_token = plain.token_ids[position]
        wrong_token = (right_token + 1) % 200
        return {right_token: 0.6, wrong_token: 0.3}

    seen = record_draft_logits(monkeypatch, override=draft_the_right_token)
    (drafted,) = make_requests(path, [prompt], 12)
    with load_with_speculator(path, speculative=SpeculativeConfig("mtp", 8)) as (
        runner,
        speculator,
    ):
        engine = EngineLoop(runner, speculator, Reporter())
        engine.complete([drafted])

    assert drafted.output_ids == plain.output_ids
    assert engine.decode.tokens > 2 * engine.decode.passes
    assert max(len(draft_tokens) for _, draft_tokens, _ in seen) >= 2
    for token_ids, draft_tokens, top_logits in seen:
        expected = reference.logits(token_ids, draft_tokens)[top_logits.token_ids]
        assert max_relative_error(top_logits.logits, expected) < 2e-3


def test_a_damaged_mtp_layer_is_not_read_unless_it_drafts_and_changes_no_answer(file_of, tmp_path):
    mtp_prefix = "blk.3."
    nan_tensors = {
        name: np.full(shape, np.nan)
        for name, shape in VARIANTS["glm4moe"].tensors().items()
        if name.startswith(mtp_prefix)
    }
    path = write(tmp_path, "glm4moe", extra=nan_tensors)
    prompt = [1, 2, 3]
    (expected,) = make_requests(path, [prompt], 8)
    with load(path) as damaged, load(file_of("glm4moe")) as intact:
        assert np.array_equal(run(damaged, prompt), run(intact, prompt))
        model = damaged.model
        for weights in [*model.units, *model.fixed_units, *model.expert_layers]:
            assert mtp_prefix not in weights.name
        EngineLoop(intact, None, Reporter()).complete([expected])

    (drafted,) = make_requests(path, [prompt], 8)
    with load_with_speculator(path, speculative=SpeculativeConfig("mtp", 8)) as (
        runner,
        speculator,
    ):
        EngineLoop(runner, speculator, Reporter()).complete([drafted])
    assert drafted.output_ids == expected.output_ids
