import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema

from tests.support.answers import SCHEMA
from tests.support.server import Server, user, wait_until

MANUAL = [{"role": "system", "content": "0123456789" * 60}]
ANSWER_TOKENS = 12


def ask(server, messages):
    return server.chat(messages, max_tokens=ANSWER_TOKENS, logprobs=True)


def cached_tokens(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def assert_greedy_chat(reference, messages, answer):
    turns = "".join(
        f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages
    )
    entries = answer.choices[0].logprobs.content
    tokens = reference.token_ids(entry.token for entry in entries)
    logprobs = [entry.logprob for entry in entries]
    reference.assert_greedy(f"{turns}<|im_start|>assistant\n", tokens, logprobs, ANSWER_TOKENS)


def test_clients_share_passes_prefixes_and_a_schema(model, reference, backend, tmp_path):
    with closing(Server(tmp_path, model, "-c", 1024, backend=backend)) as server:
        questions = [f"Question {number}?" for number in range(16)]
        server.hold()
        with ThreadPoolExecutor(16) as pool:
            together = pool.map(lambda question: ask(server, question), questions)
            server.wait_for("ntx_open_requests", 16)
            server.release()
        assert server.metric("ntx_tokens_per_pass", "decode") > 4
        for question, answer in zip(questions, together, strict=True):
            assert_greedy_chat(reference, user(question), answer)
            assert_greedy_chat(reference, user(question), ask(server, question))

        assert cached_tokens(ask(server, MANUAL + user("1?"))) < 16
        assert cached_tokens(ask(server, MANUAL + user("2?"))) > 600
        shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        jsonschema.validate(
            json.loads(server.chat("Where?", response_format=shape).choices[0].message.content),
            SCHEMA,
        )
        with server.chat("Leaves early", stream=True) as stream:
            next(stream)
        server.wait_until_idle()


def test_sigterm_drains_and_the_prompt_cache_outlives_it(model, reference, backend, tmp_path):
    arguments = model, "-c", 1024, "--prompt-cache", tmp_path / "cache"
    with closing(Server(tmp_path, *arguments, backend=backend)) as server:
        cold = ask(server, MANUAL + user("1?"))
        server.hold()
        stream = server.chat("Hi", stream=True, max_tokens=20)
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log)
        server.release()
        assert (
            list(stream)[-1].choices[0].finish_reason == "length" and server.process.wait(60) == 0
        )
    with closing(Server(tmp_path, *arguments, backend=backend)) as server:
        warm = ask(server, MANUAL + user("1?"))
    assert cached_tokens(cold) == 0 and cached_tokens(warm) > 600
    for answer in (cold, warm):
        assert_greedy_chat(reference, MANUAL + user("1?"), answer)
