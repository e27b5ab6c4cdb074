"""These tests check that many clients share passes, and that prompts share prefixes."""

import asyncio
import random
from contextlib import suppress

import openai
import pytest

from tests.support.server import user

pytestmark = pytest.mark.slow

QUESTIONS = [f"{'Common start. ' * (number % 4)}Question {number * 7919}" for number in range(24)]


# The size of a batch moves this model's logits by about 0.001, which can break a closer tie.
MIN_LEAD = 0.005


def tie_free_answers(server):
    """Returns the greedy answers to those questions in whose answers every token clearly leads."""
    answers = {}
    for question in QUESTIONS:
        (choice,) = server.chat(question, max_tokens=24, logprobs=True, top_logprobs=2).choices
        best_two = [token.top_logprobs for token in choice.logprobs.content]
        if all(best.logprob - second.logprob > MIN_LEAD for best, second in best_two):
            answers[question] = choice.message.content
    return answers


async def ask(client, question, stream):
    fields = {"model": "any", "messages": user(question), "temperature": 0, "max_tokens": 24}
    if not stream:
        return (await client.chat.completions.create(**fields)).choices[0].message.content
    async with await client.chat.completions.create(**fields, stream=True) as chunks:
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


async def run_clients(server, rng, answers):
    """Runs 200 clients, of which a third leave, either while queued or in mid-answer.

    Each of those leaves when a random one of the others has been answered.
    """
    async with openai.AsyncOpenAI(
        base_url=server.url, api_key="none", max_retries=0, timeout=300
    ) as client:
        questions = rng.choices(list(answers), k=200)
        tasks = [
            asyncio.create_task(ask(client, question, rng.random() < 0.5)) for question in questions
        ]
        leaving = rng.sample(range(200), 67)
        staying = [number for number in range(200) if number not in leaving]
        for number in leaving:
            trigger = rng.choice([other for other in staying if other < number] or staying)
            tasks[trigger].add_done_callback(lambda _, task=tasks[number]: task.cancel())
        for number in staying:
            assert await tasks[number] == answers[questions[number]]
        for number in leaving:
            with suppress(asyncio.CancelledError):
                await tasks[number]


def test_200_clients_of_which_a_third_leave(serve, tiny):
    server = serve(tiny, "-c", 256)
    rng = random.Random(0)
    resident = []
    answers = tie_free_answers(server)
    assert len(set(answers.values())) > len(QUESTIONS) // 2
    for _ in range(3):
        asyncio.run(run_clients(server, rng, answers))
        server.wait_until_idle()
        resident.append(server.metric("process_resident_memory_bytes"))
    assert server.metric("ntx_requests_total", "499") > 60
    assert server.metric("ntx_requests_total", "500") is None
    assert resident[-1] - resident[0] < 8 << 20


def test_clients_share_passes_and_metrics_count_them(serve, endless):
    server = serve(endless)
    server.hold()
    streams = [server.chat(f"Hi {number}", stream=True, max_tokens=100) for number in range(16)]
    server.release()
    assert all(list(stream)[-1].choices[0].finish_reason == "length" for stream in streams)
    assert server.metric("ntx_generated_tokens_total") == 1600
    assert server.metric("ntx_tokens_per_pass", "decode") > 15
    assert (
        server.metric("ntx_passes_total", "decode") + server.metric("ntx_passes_total", "prefill")
        <= 102
    )
    assert server.metric("ntx_weight_bytes", "vram") > 0
    assert server.metric("ntx_streamed_bytes_total", "disk") == 0
    assert server.metric("ntx_cpu_bytes_total") == 0
    assert server.metric("ntx_disk_wait_seconds_total") == 0


def test_a_long_prompt_with_a_new_last_message_prefills_only_the_new_tokens(serve, tiny):
    server = serve(tiny, "-c", 8192, "--max-seqs", 2)
    manual = [{"role": "system", "content": "".join(random.Random(0).choices("ABCDEFGH", k=8000))}]
    first = server.chat(manual + user("1?"), max_tokens=1).usage
    server.chat("Something else", max_tokens=1)
    before = server.metric("ntx_pass_tokens_total", "prefill")
    second = server.chat(manual + user("2?"), max_tokens=1).usage
    new = second.prompt_tokens - second.prompt_tokens_details.cached_tokens
    assert first.prompt_tokens > 8000
    assert first.prompt_tokens_details.cached_tokens == 0
    assert new == 14  # These tokens are "2?" and the template's ending.
    assert server.metric("ntx_pass_tokens_total", "prefill") - before == new


def test_a_prompt_cache_outlives_the_server(serve, tiny, endless, tmp_path):
    def serve_once(model):
        server = serve(model, "--prompt-cache", tmp_path / "cache", "--prompt-cache-size", "64MiB")
        answer = server.chat("0123456789" * 50, max_tokens=16)
        server.process.terminate()
        assert server.process.wait(60) == 0
        return answer.choices[0].message.content, answer.usage.prompt_tokens_details.cached_tokens

    text, cold_cached = serve_once(tiny)
    again, warm_cached = serve_once(tiny)
    _, other_cached = serve_once(endless)
    assert again == text
    assert warm_cached > 500
    assert cold_cached == 0
    assert other_cached == 0
