import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema

from tests.on_each_backend.answers import SCHEMA, assert_alike
from tests.serving.server import Server, user, wait_until

MANUAL = [{"role": "system", "content": "0123456789" * 60}]


def ask(server, messages):
    """Its tokens with their log-probabilities, and how much of its prompt was cached."""
    answer = server.chat(messages, max_tokens=12, logprobs=True)
    pairs = [(each.bytes, each.logprob) for each in answer.choices[0].logprobs.content]
    return pairs, answer.usage.prompt_tokens_details.cached_tokens


def test_clients_share_passes_prefixes_and_a_schema(model, backend, tmp_path):
    with closing(Server(tmp_path, model, "-c", 1024, backend=backend)) as server:
        questions = [f"Question {number}?" for number in range(16)]
        server.hold()
        with ThreadPoolExecutor(16) as pool:
            together = pool.map(lambda question: ask(server, question)[0], questions)
            server.wait_for("ntx_open_requests", 16)
            server.release()
        assert server.metric("ntx_tokens_per_pass", "decode") > 4
        for question, answer in zip(questions, together, strict=True):
            assert_alike(answer, ask(server, question)[0])

        assert ask(server, MANUAL + user("1?"))[1] < 16 and ask(server, MANUAL + user("2?"))[1] > 600
        shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        jsonschema.validate(json.loads(server.chat("Where?", response_format=shape).choices[0].message.content), SCHEMA)
        with server.chat("Leaves early", stream=True) as stream:
            next(stream)
        server.wait_until_idle()


def test_sigterm_drains_and_the_prompt_cache_outlives_it(model, backend, tmp_path):
    arguments = model, "-c", 1024, "--prompt-cache", tmp_path / "cache"
    with closing(Server(tmp_path, *arguments, backend=backend)) as server:
        first, cold = ask(server, MANUAL + user("1?"))
        server.hold()
        stream = server.chat("Hi", stream=True, max_tokens=20)
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.log)
        server.release()
        assert list(stream)[-1].choices[0].finish_reason == "length" and server.process.wait(60) == 0
    with closing(Server(tmp_path, *arguments, backend=backend)) as server:
        again, warm = ask(server, MANUAL + user("1?"))
    assert cold == 0 and warm > 600
    assert_alike(again, first)
