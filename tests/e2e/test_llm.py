import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from ntx_gds import LLM, NtxError, SamplingParams
from ntx_gds.sizes import MIB
from tests.support.answers import SCHEMA
from tests.support.backends import make_backend

GREEDY = SamplingParams(temperature=0, max_tokens=12)
PROMPTS = [f"Once upon a time there were {n}" for n in range(20)]


def assert_greedy_completion(reference, prompt, completion):
    reference.assert_greedy(prompt, completion.tokens, completion.logprobs, GREEDY.max_tokens)


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_threads_other_than_its_maker_use_and_close_it(model, reference, backend):
    llm = in_a_new_thread(lambda: LLM(model, context=256, backend=backend))
    with ThreadPoolExecutor(4) as pool:
        apart = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY), PROMPTS))
    for prompt, completion in zip(
        PROMPTS * 2, [*apart, *llm.generate(PROMPTS, GREEDY)], strict=True
    ):
        assert_greedy_completion(reference, prompt, completion)
    unfinished = llm.stream(PROMPTS[0])
    assert in_a_new_thread(lambda: next(unfinished))
    shaped = llm.chat(
        [{"role": "user", "content": "Where?"}], SamplingParams(seed=1, json_schema=SCHEMA)
    )
    jsonschema.validate(json.loads(shaped.text), SCHEMA)
    in_a_new_thread(llm.close)
    with pytest.raises(NtxError, match="closed"):
        list(unfinished)


def test_one_outlives_another(model, reference, backend):
    first, second = (LLM(model, context=256, max_seqs=2, backend=backend) for _ in range(2))
    with second:
        with first, ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(lambda llm: llm.generate(PROMPTS[0], GREEDY), (first, second)))
        answers.append(second.generate(PROMPTS[0], GREEDY))
    for completion in answers:
        assert_greedy_completion(reference, PROMPTS[0], completion)


@pytest.mark.gpu
def test_closing_frees_the_gpu(model):
    """The first round also loads what libraries keep for the life of the process."""
    with make_backend("gpu") as observer:
        for _ in range(2):
            before = observer.used_bytes()
            with LLM(model, max_seqs=64, backend="cuda") as llm:
                llm.generate(PROMPTS, GREEDY)
                held = observer.used_bytes() - before
        assert held > 200 * MIB and observer.used_bytes() - before < 16 * MIB
