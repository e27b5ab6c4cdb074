"""Runs SmolLM3-3B with its real weights. That takes minutes on a CPU, so it must be asked for:

NTX_TEST_SMOLLM3=SmolLM3-3B-F16.gguf pytest tests/e2e/test_real_weights.py -k cpu  # or gpu
"""

import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ntx_gds import LLM, SamplingParams
from tests.support.backends import GPU
from tests.support.chat_models import tool, user
from tests.support.llama_logits import llama_cpp_all_logits
from tests.support.schemas import closed_object
from tests.support.server import Server
from tests.support.vocabularies import load

VARIABLE = "NTX_TEST_SMOLLM3"
MODEL = Path(os.environ.get(VARIABLE, "")).absolute()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(
        VARIABLE not in os.environ, reason=f"{VARIABLE} does not name SmolLM3-3B's F16 file"
    ),
]

PROMPTS = [
    "The three longest rivers of Europe are",
    "def is_prime(n):\n",
    "Es war einmal ein Müller, der",
]
NUM_TOKENS = 64
# The two programs round differently. Only between logits this close may that change the choice.
MAX_TIE_GAP = 0.03
WEATHER = tool(
    "get_weather",
    closed_object(city={"type": "string"}),
    description="Gives the weather in a city now.",
)


@pytest.fixture(params=["cpu", GPU])
def backend(request):
    return "cuda" if request.param == "gpu" else "cpu"


def test_greedy_tokens_are_those_of_llama_cpp(backend):
    """llama.cpp decodes our tokens one by one. If it would choose each, they are its own."""
    params = SamplingParams(temperature=0, max_tokens=NUM_TOKENS)
    with LLM(MODEL, backend=backend, context=512) as llm:
        completions = llm.generate(PROMPTS, params)

    tokenizer = load(MODEL)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        tokens = completion.tokens
        assert len(tokens) == NUM_TOKENS
        passes = [tokenizer.encode_prompt(prompt), *([token] for token in tokens[:-1])]
        logits = llama_cpp_all_logits(MODEL, passes)[-NUM_TOKENS:]
        gaps = logits.max(axis=1) - logits[np.arange(NUM_TOKENS), tokens]
        print(f"{prompt + completion.text!r}: {np.count_nonzero(gaps)} differ, by {gaps.max():.4f}")
        assert gaps.max() <= MAX_TIE_GAP


def test_a_round_of_tool_use_with_reasoning(tmp_path, backend):
    messages = [{"role": "system", "content": "Be brief."}, *user("Is it warm in Oslo now?")]
    body = {"tools": [WEATHER], "reasoning_effort": "high", "max_tokens": 600}
    with closing(Server(tmp_path, MODEL, "-c", 2048, backend=backend)) as server:
        server.wait_until_ready()
        client = server.client.with_options(timeout=2000)

        def ask():
            with client.chat.completions.stream(
                model="any", messages=messages, temperature=0, **body
            ) as stream:
                completion = stream.until_done().current_completion_snapshot
            print(completion.choices[0].message)
            return completion.choices[0]

        first = ask()
        assert first.finish_reason == "tool_calls"
        assert first.message.reasoning_content
        (call,) = first.message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        weather = json.dumps({"temperature_celsius": 23, "sky": "sunny"})
        result = {"role": "tool", "tool_call_id": call.id, "content": weather}
        messages += [first.message, result]
        second = ask()
        assert second.finish_reason == "stop"
        assert second.message.reasoning_content
        assert "23" in second.message.content
        assert "get_weather" not in second.message.content
