"""These tests check that the work on a large request holds up nobody else, and can be dropped."""

import asyncio
import base64
import random
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import openai
import pytest

from ntx_gds.chat import template_process
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.prompt.encoder import PromptEncoder
from ntx_gds.protocol.validation.body import load_json
from ntx_gds.server import parsing
from ntx_gds.server.parsing import ParserPools
from ntx_gds.tokenizer.byte_bpe import ByteBPE
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.yield_points import yield_hook, yield_point
from tests.support.chat_models import FAMILIES, Model, write_family
from tests.support.server import user

BASE64 = base64.b64encode(random.Random(0).randbytes(600_000)).decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "plain.gguf"
    return Model(write_family(path, *FAMILIES["plain"]))


@pytest.mark.parametrize("small_bytes", [100, 200_000])
def test_a_request_does_not_queue_behind_far_larger_ones(small_bytes):
    async def scenario():
        pools = ParserPools(is_engine_busy=lambda: False)
        release = threading.Event()
        large = [asyncio.create_task(pools.run(release.wait, 8 << 20)) for _ in range(16)]
        await asyncio.sleep(0)
        try:
            await asyncio.wait_for(pools.run(release.set, small_bytes), 60)
        finally:
            release.set()
        assert all(await asyncio.gather(*large))

    asyncio.run(scenario())


def test_the_work_of_a_client_that_left_ends_or_never_starts():
    events = []
    started = threading.Event()
    left = threading.Event()

    def parse():
        events.append("started")
        started.set()
        left.wait()
        yield_point()
        events.append("went on")

    async def scenario():
        pools = ParserPools(is_engine_busy=lambda: False)
        tasks = [asyncio.create_task(pools.run(parse, 8 << 20)) for _ in range(4)]
        await asyncio.to_thread(started.wait)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        left.set()
        await pools.run(lambda: events.append("next"), 8 << 20)

    asyncio.run(scenario())
    assert events == ["started", "next"]


@pytest.mark.parametrize(
    ("is_busy", "work_ms", "pauses"), [(True, 500, True), (False, 500, False), (True, 40, False)]
)
def test_long_work_leaves_a_busy_engine_most_of_the_time(monkeypatch, is_busy, work_ms, pauses):
    sleeps = []
    clock = SimpleNamespace(now=0.0, sleep=sleeps.append, thread_time=lambda: clock.now)
    monkeypatch.setattr(parsing, "time", clock)

    def parse():
        for _ in range(work_ms):
            clock.now += 0.001
            yield_point()

    asyncio.run(ParserPools(is_engine_busy=lambda: is_busy).run(parse, 100))
    if pauses:
        assert sum(sleeps) > clock.now
    else:
        assert sleeps == []


def test_a_short_conversation_is_rendered_while_a_long_one_is(monkeypatch):
    process = template_process.TemplateProcess("{{ messages | length }}")
    real_exchange = template_process._Worker.exchange
    is_rendering = threading.Event()
    release = threading.Event()

    def held_exchange(worker, *lines):
        if len(lines[-1]) > len(BASE64):
            is_rendering.set()
            release.wait()
        return real_exchange(worker, *lines)

    monkeypatch.setattr(template_process._Worker, "exchange", held_exchange)
    with ThreadPoolExecutor(2) as threads:
        long = threads.submit(process.render, {"messages": BASE64})
        is_rendering.wait()
        try:
            assert threads.submit(process.render, {"messages": "Hi"}).result(60) == {"text": "2"}
        finally:
            release.set()
        assert long.result() == {"text": str(len(BASE64))}


def test_a_request_can_be_dropped_at_any_yield_point_without_harm(model):
    body = {"messages": user("Hello <|im_end|> é" + "a" * 100)}
    expected = model.accept(**body).generations[0].token_ids
    for num_passed in count():
        points = iter(range(num_passed))

        def hook(points=points):
            if next(points, None) is None:
                raise CancelledError

        try:
            with yield_hook(hook):
                model.accept(**body)
        except CancelledError:
            assert model.accept(**body).generations[0].token_ids == expected
        else:
            break
    assert num_passed > 5


@pytest.fixture
def split_chars(monkeypatch):
    """Lists the length of each text that is split into words."""
    lengths = []
    pre_tokenize = ByteBPE.pre_tokenize

    def counting(model, text):
        lengths.append(len(text))
        return pre_tokenize(model, text)

    monkeypatch.setattr(ByteBPE, "pre_tokenize", counting)
    return lengths


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Gives a model whose longest token is as long as Qwen's, so a length alone proves little."""
    path = tmp_path_factory.mktemp("model") / "roomy.gguf"
    return Model(write_family(path, FAMILIES["plain"].template, ["=" * 128]), context=32768)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": user(BASE64)},
        {"messages": user(BASE64[:400]) * 2000},
        {"messages": user("<|im_start|>" * 70_000)},
        {"prompt": BASE64},
        {"prompt": "<|im_start|>a" * 70_000},
        {"prompt": [1] * 400_000},
    ],
    ids=["base64", "many messages", "quoted specials", "raw", "specials", "ids"],
)
def test_a_huge_prompt_is_refused_without_being_tokenized(roomy, split_chars, body):
    with pytest.raises(RequestError, match="larger -c") as raised:
        roomy.accept(**body)
    assert raised.value.status == 400
    assert raised.value.code == "context_length_exceeded"
    assert split_chars == []


def test_a_list_of_prompts_is_refused_before_the_short_ones_are_tokenized(roomy, split_chars):
    encoder = PromptEncoder(roomy.tokenizer, ContextLimit(32768))
    with pytest.raises(RequestError):
        encoder.encode_completions(["a", "b", BASE64])
    assert split_chars == []
    prompts = ["a", [7, 8, 9], "some text"]
    assert encoder.encode_completions(prompts) == list(map(encoder.encode_completion, prompts))


@pytest.mark.slow
def test_clients_that_leave_a_huge_prompt_behind_leave_the_server_free(serve, tiny):
    server = serve(tiny)
    for _ in range(4):
        server.send(BASE64).close()
    assert server.chat("Hi", max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat(BASE64)
    assert raised.value.code == "context_length_exceeded"
    server.wait_until_idle()


@pytest.mark.parametrize("value", ["NaN", "[1, 1" + "0" * 400 + "]", "[" * 101 + "]" * 101])
def test_a_body_that_is_only_loaded_is_still_sanitized(model, value):
    body = load_json(f'{{"prompt": "a", "metadata": {value}}}')
    with pytest.raises(RequestError, match="The JSON"):
        model.accept(**body)
