"""Runs `ntx-gds serve` from end to end, with the OpenAI client."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import pytest

from tests.support.answers import SCHEMA
from tests.support.server import Server, user, wait_until

pytestmark = pytest.mark.slow

SYSTEM_PROMPT_TOKENS = 600  # Each digit is a token.
LONG_SYSTEM_PROMPT = [{"role": "system", "content": "0123456789" * 60}]
ANSWER_TOKENS = 12
NUM_CLIENTS = 16


def ask(server, messages):
    return server.chat(messages, max_tokens=ANSWER_TOKENS, logprobs=True)


def cached_tokens(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def assert_greedy_chat(reference, messages, answer):
    prompt = ""
    for message in messages:
        prompt += f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n"
    prompt += "<|im_start|>assistant\n"
    entries = answer.choices[0].logprobs.content
    tokens = reference.token_ids(entry.token for entry in entries)
    logprobs = [entry.logprob for entry in entries]
    reference.assert_greedy(prompt, tokens, logprobs, ANSWER_TOKENS)


def test_clients_share_passes_prefixes_and_a_schema(model, reference, backend, tmp_path):
    with closing(Server(tmp_path, model, "-c", 1024, backend=backend)) as server:
        # Hold the first pass until every request has arrived, so that they are batched.
        questions = [f"Question {number}?" for number in range(NUM_CLIENTS)]
        server.hold()
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            batched_answers = pool.map(lambda question: ask(server, question), questions)
            server.wait_for("ntx_open_requests", NUM_CLIENTS)
            server.release()
        assert server.metric("ntx_tokens_per_pass", "decode") > 4
        for question, batched_answer in zip(questions, batched_answers, strict=True):
            assert_greedy_chat(reference, user(question), batched_answer)
            assert_greedy_chat(reference, user(question), ask(server, question))

        cold = ask(server, LONG_SYSTEM_PROMPT + user("1?"))
        warm = ask(server, LONG_SYSTEM_PROMPT + user("2?"))
        assert cached_tokens(cold) < 16
        assert cached_tokens(warm) > SYSTEM_PROMPT_TOKENS

        json_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        structured = server.chat("Where?", response_format=json_format)
        jsonschema.validate(json.loads(structured.choices[0].message.content), SCHEMA)

        with server.chat("Leaves early", stream=True) as stream:
            next(stream)
        server.wait_until_idle()


def test_sigterm_drains_and_the_prompt_cache_outlives_it(model, reference, backend, tmp_path):
    arguments = [model, "-c", 1024, "--prompt-cache", tmp_path / "cache"]
    messages = LONG_SYSTEM_PROMPT + user("1?")
    with closing(Server(tmp_path, *arguments, backend=backend)) as server:
        cold = ask(server, messages)
        server.hold()
        stream = server.chat("Hi", stream=True, max_tokens=20)
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log)
        server.release()
        last_chunk = list(stream)[-1]
        assert last_chunk.choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
    with closing(Server(tmp_path, *arguments, backend=backend)) as server:
        warm = ask(server, messages)

    assert cached_tokens(cold) == 0
    assert cached_tokens(warm) > SYSTEM_PROMPT_TOKENS
    assert_greedy_chat(reference, messages, cold)
    assert_greedy_chat(reference, messages, warm)
