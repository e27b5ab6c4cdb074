"""Runs `ntx-gds serve` on a MoE with experts on disk, through a failed read and through a kill."""

import signal
from contextlib import closing

import numpy as np
import openai
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.weights.experts.warm_start import read_counts
from tests.support.server import Server, user, wait_until
from tests.support.tiny import SPECIALS, VOCAB, write_tiny

pytestmark = pytest.mark.slow

SMALL_MEMORY = ["-c", 512, "--vram", "16MiB", "--ram", "2MiB", "--draft", "none"]
SYSTEM_PROMPT = [{"role": "system", "content": "0123456789" * 10}]
FIRST_CHAT = SYSTEM_PROMPT + user("1?")
LONGER_CHAT = SYSTEM_PROMPT + user("9876543210" * 20)


@pytest.fixture
def moe_model(tmp_path, monkeypatch):
    """Returns a MoE that never ends an answer, and has no saved counts."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    logit_bias = np.zeros(VOCAB)
    logit_bias[-len(SPECIALS) :] = -99.0
    sizes = {"layers": 2, "experts": 32, "n_ff": 256, "types": Type.F16}
    return write_tiny(tmp_path / "moe.gguf", extra={"output.bias": logit_bias}, **sizes)


def ask(server, messages):
    """Returns an answer's logprobs, and the number of its prompt's tokens that were cached."""
    answer = server.chat(messages, max_tokens=6, logprobs=True)
    logprobs = [entry.logprob for entry in answer.choices[0].logprobs.content]
    return logprobs, answer.usage.prompt_tokens_details.cached_tokens


def test_a_failed_read_fails_the_request_by_name_and_spoils_no_saved_prompt(moe_model, tmp_path):
    with closing(Server(tmp_path, moe_model, *SMALL_MEMORY)) as server:
        expected_logprobs, _ = ask(server, LONGER_CHAT)

    prompt_cache = tmp_path / "prompts"
    arguments = [moe_model, *SMALL_MEMORY, "--prompt-cache", prompt_cache]
    with closing(Server(tmp_path, *arguments)) as server:
        ask(server, FIRST_CHAT)
        wait_until(lambda: any(path.stat().st_size for path in prompt_cache.rglob("*.*")))
        (tmp_path / "bad_drive").touch()
        with pytest.raises(openai.InternalServerError) as raised:
            ask(server, LONGER_CHAT)
        assert "Reading moe.gguf failed: Input/output error" in raised.value.message
        assert str(tmp_path) not in raised.value.message
        server.process.terminate()
        assert server.process.wait(60) == 1

    (tmp_path / "bad_drive").unlink()
    with closing(Server(tmp_path, *arguments)) as server:
        logprobs, cached_tokens = ask(server, LONGER_CHAT)
    assert 0 < cached_tokens < 128  # These are the first chat's.
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)


def test_a_killed_server_keeps_its_use_counts(moe_model, tmp_path):
    model = Decoder(open_gguf(moe_model))
    (tmp_path / "save_s").write_text("0.05")
    with closing(Server(tmp_path, moe_model, *SMALL_MEMORY)) as server:
        ask(server, FIRST_CHAT)
        wait_until(lambda: read_counts(model.file, model.expert_layers) is not None)
    assert server.process.returncode == -signal.SIGKILL
    assert read_counts(model.file, model.expert_layers).any()
