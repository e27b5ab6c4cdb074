"""Uses the `LLM` class from end to end, from several threads."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from ntx_gds import LLM, NtxError, SamplingParams
from ntx_gds.sizes import MIB
from tests.support.answers import SCHEMA
from tests.support.backends import make_backend

GREEDY = SamplingParams(temperature=0, max_tokens=12)
PROMPTS = [f"Once upon a time there were {number}" for number in range(20)]


def assert_greedy_completion(reference, prompt, completion):
    reference.assert_greedy(prompt, completion.tokens, completion.logprobs, GREEDY.max_tokens)


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_any_thread_may_use_and_close_an_llm(model, reference, backend):
    llm = in_a_new_thread(lambda: LLM(model, context=256, backend=backend))
    with ThreadPoolExecutor(4) as pool:
        from_threads = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY), PROMPTS))
    batched = llm.generate(PROMPTS, GREEDY)
    for completions in (from_threads, batched):
        for prompt, completion in zip(PROMPTS, completions, strict=True):
            assert_greedy_completion(reference, prompt, completion)

    unfinished_stream = llm.stream(PROMPTS[0])
    assert in_a_new_thread(lambda: next(unfinished_stream))
    messages = [{"role": "user", "content": "Where?"}]
    structured = llm.chat(messages, SamplingParams(seed=1, json_schema=SCHEMA))
    jsonschema.validate(json.loads(structured.text), SCHEMA)

    in_a_new_thread(llm.close)
    with pytest.raises(NtxError, match="closed"):
        list(unfinished_stream)


def test_one_llm_outlives_another(model, reference, backend):
    prompt = PROMPTS[0]
    first = LLM(model, context=256, max_seqs=2, backend=backend)
    second = LLM(model, context=256, max_seqs=2, backend=backend)
    with second:
        with first, ThreadPoolExecutor(2) as pool:
            completions = list(pool.map(lambda llm: llm.generate(prompt, GREEDY), (first, second)))
        completions.append(second.generate(prompt, GREEDY))
    for completion in completions:
        assert_greedy_completion(reference, prompt, completion)


@pytest.mark.gpu
@pytest.mark.exclusive
def test_closing_frees_the_gpu(model):
    """Only the second round counts, since the first loads what libraries keep for good."""
    with make_backend("gpu") as observer:
        for _ in range(2):
            bytes_before = observer.used_bytes()
            with LLM(model, max_seqs=64, backend="cuda") as llm:
                llm.generate(PROMPTS, GREEDY)
                held_bytes = observer.used_bytes() - bytes_before
        leaked_bytes = observer.used_bytes() - bytes_before
    assert held_bytes > 200 * MIB
    assert leaked_bytes < 16 * MIB
