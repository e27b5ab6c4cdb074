"""Multi-token-prediction layers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.modeling_layers import MtpLayer

from ntx_gds.report import Reporter
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.speculative.mtp import MtpDrafter
from tests.support.architectures import VARIANTS, steady, write
from tests.support.backends import error, load, load_drafted, random_tokens, run
from tests.support.requests import generations
from tests.support.tiny import write_tiny
from tests.support.twins import filled, qwen_values, read_layers, translate, twin

_OWN = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head_norm": "post_norm"}


def their_logits(path, shape):
    """Gives a function from a text and guesses after it to the logits for the next guess."""
    model, tensors = twin(path, shape), read_layers(path)[shape.layers]
    base, last = model.model, shape.layers - 1
    state = {f"mtp_block.{name}": values for name, values in translate(tensors, shape).items()}
    for ours, theirs in _OWN.items():
        values = tensors[name := f"nextn.{ours}.weight"]
        state[f"{theirs}.weight"] = (
            qwen_values(name, values, shape) if "qwen" in shape.arch else values
        )
    layer = filled(MtpLayer(model.config, type(base.layers[last]), type(base.norm), last), state)

    def logits(text, guesses):
        hidden = base(torch.tensor([text[:-1]])).last_hidden_state
        for count in range(len(guesses) + 1):
            embedded = base.embed_tokens(torch.tensor([[*text[1:], *guesses[:count]]]))
            positions = torch.arange(length := embedded.shape[1])[None]
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            turns = base.rotary_emb(
                hidden, positions.expand(3, 1, -1) if "qwen" in shape.arch else positions
            )
            out = layer(embedded, hidden, turns, mask, positions, None)[:, -1:]
            hidden = torch.cat([hidden, out], dim=1)
        return model.lm_head(out)[0, 0].numpy()

    return logits


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "glm4moe", "deepseek2"])
def test_guesses_equal_transformers_at_every_level_and_after_accepted_ones(
    tmp_path, monkeypatch, name
):
    shape, seen, odds = replace(steady(name), with_mtp=True), [], MtpDrafter._odds
    path = write_tiny(tmp_path / "m.gguf", shape)

    def spy(draft, node, shortlist, generation):
        seen.append((list(generation.token_ids), node.path(), shortlist))
        ahead = answer.token_ids[len(generation.token_ids) + node.depth :]
        return (
            {ahead[0]: 0.6, (ahead[0] + 1) % 200: 0.3}
            if ahead
            else odds(draft, node, shortlist, generation)
        )

    with load(path) as runner:
        (answer,) = generations(path, [random_tokens(30)], 12)
        EngineLoop(runner, None, Reporter()).complete([answer])
    monkeypatch.setattr(MtpDrafter, "_odds", spy)
    with load_drafted(path, speculative=SpeculativeConfig("mtp", 8)) as (runner, speculator):
        (engine := EngineLoop(runner, speculator, Reporter())).complete(
            again := generations(path, [random_tokens(30)], 12)
        )
    assert (
        again[0].output_ids == answer.output_ids and engine.decode.tokens > 2 * engine.decode.passes
    )
    expected = their_logits(path, shape)
    assert max(len(guesses) for _, guesses, _ in seen) >= 2
    for text, guesses, (tokens, logits, _) in seen:
        assert error(logits, expected(text, guesses)[tokens]) < 2e-3


def test_they_are_not_read_unless_they_draft(file_of, tmp_path):
    names = (name for name in VARIANTS["glm4moe"].tensors().items() if name[0].startswith("blk.3."))
    spoilt = write(
        tmp_path, "glm4moe", extra={name: np.full(shape, np.nan) for name, shape in names}
    )
    with load(spoilt) as runner, load(file_of("glm4moe")) as plain:
        assert np.array_equal(run(runner, [1, 2, 3]), run(plain, [1, 2, 3]))
        assert not any(
            "blk.3." in each.name
            for each in (*runner.model.units, *runner.model.fixed, *runner.model.expert_layers)
        )
        (expected,) = generations(spoilt, [[1, 2, 3]], 8)
        EngineLoop(plain, None, Reporter()).complete([expected])
    with load_drafted(spoilt, speculative=SpeculativeConfig("mtp", 8)) as (runner, speculator):
        EngineLoop(runner, speculator, Reporter()).complete(
            answers := generations(spoilt, [[1, 2, 3]], 8)
        )
    assert answers[0].output_ids == expected.output_ids
