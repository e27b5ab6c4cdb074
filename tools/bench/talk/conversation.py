"""Holds a scenario's conversation with a server that is ready, and measures each step."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from ntx_gds.modelfile.gguf_file import open_gguf
from tools.bench.talk.client import Client, Metrics
from tools.bench.talk.table import Scenario, Turn

# A step is the result of one turn, or of one round of clients. Its "name" is the same on every
# side, and so are its prompts.
Step = dict[str, Any]

_TIERS = ("vram", "ram", "disk")
_STREAMED_TIERS = ("ram", "disk")
_DISK_WAIT = ("ntx_disk_wait_seconds_total",)  # An older checkout lacks it.


class Vocabulary(NamedTuple):
    """Holds the tokens that prompts are drawn from, and the one that would end an answer."""

    normal_ids: list[int]
    eos_id: int


def read_vocabulary(model: Path) -> Vocabulary:
    with closing(open_gguf(model)) as file:
        token_types = file.numbers("tokenizer.ggml.token_type")
        normal_ids = np.flatnonzero(token_types == TokenType.NORMAL).tolist()
        return Vocabulary(normal_ids, file.integer("tokenizer.ggml.eos_token_id"))


class Conversation:
    """Sends seeded random tokens, so that every side gets the same prompts.

    `kernel_cache` is the server's folder of compiled kernels. It is None for the peer, which has
    neither that nor our metrics.
    """

    def __init__(
        self, client: Client, scenario: Scenario, vocabulary: Vocabulary, kernel_cache: Path | None
    ) -> None:
        self._client = client
        self._scenario = scenario
        self._vocabulary = vocabulary
        self._kernel_cache = kernel_cache
        self._rng = random.Random(0)
        # Each request of a turn adds its time.monotonic().
        self.first_token_times: list[float] = []

    def turns(self, *, repeat_stalled: bool) -> Iterator[Step]:
        """Yields each turn as it ends. A prompt leaves the answers out, since those differ by side.

        With `repeat_stalled`, an answer whose decode waited for the compiler is timed again.
        """
        prompt: list[int] = []
        for turn in self._scenario.turns:
            known_tokens = len(prompt)
            prompt += self._random_tokens(turn.new_tokens)
            step = self._turn(prompt, turn)
            if repeat_stalled and step.get("decode", {}).get("compiled"):
                stalled_tok_s = step["decode"]["tok_s"]
                step["decode"] = self._turn(prompt, turn)["decode"]
                step["decode"]["stalled_tok_s"] = stalled_tok_s
            name = f"+{turn.new_tokens}" if known_tokens else f"{turn.new_tokens}"
            yield {"name": name, "known_tokens": known_tokens, **step}

    def clients(self, name: str) -> Step:
        """Sends a new prompt from each client at once. The rate's time includes the prefills."""
        num_clients = self._scenario.clients
        turn = self._scenario.client_turn
        prompts = [self._random_tokens(turn.new_tokens) for _ in range(num_clients)]
        kernels_before = self._count_kernels()
        metrics_before = self._metrics()
        with ThreadPoolExecutor(num_clients) as pool:
            started = time.perf_counter()
            futures = [
                pool.submit(self._client.complete, prompt, turn.answer_tokens) for prompt in prompts
            ]
            num_tokens = sum(future.result().tokens for future in futures)
            seconds = time.perf_counter() - started
        return {
            "name": name,
            "tokens": num_tokens,
            "seconds": seconds,
            "tok_s": num_tokens / seconds,
            "compiled": self._count_kernels() - kernels_before,
            **traffic_between(metrics_before, self._metrics()),
        }

    def _turn(self, prompt: list[int], turn: Turn) -> Step:
        kernels_before = self._count_kernels()
        metrics_before = self._metrics()
        kernels_at_first_token = kernels_before
        metrics_at_first_token = metrics_before

        def on_first_token() -> None:
            nonlocal kernels_at_first_token, metrics_at_first_token
            self.first_token_times.append(time.monotonic())
            kernels_at_first_token = self._count_kernels()
            metrics_at_first_token = self._metrics()

        answer = self._client.complete(prompt, turn.answer_tokens, on_first_token)
        step = {
            "prompt_tokens": len(prompt),
            "cached_tokens": answer.cached_tokens,
            "first_token_s": answer.first_token_s,
            "compiled": kernels_at_first_token - kernels_before,
            **traffic_between(metrics_before, metrics_at_first_token),
        }
        if answer.decode_tok_s:
            step["decode"] = {
                "tokens": answer.tokens,
                "tok_s": answer.decode_tok_s,
                "compiled": self._count_kernels() - kernels_at_first_token,
                **traffic_between(metrics_at_first_token, self._metrics()),
            }
        return step

    def _random_tokens(self, count: int) -> list[int]:
        return self._rng.choices(self._vocabulary.normal_ids, k=count)

    def _metrics(self) -> Metrics:
        return self._client.metrics() if self._kernel_cache else {}

    def _count_kernels(self) -> int:
        if not (self._kernel_cache and self._kernel_cache.is_dir()):
            return 0
        return sum(1 for _ in self._kernel_cache.iterdir())


def traffic_between(before: Metrics, after: Metrics) -> Step:
    """Describes the passes between two readings of our metrics. It is empty if there were none."""

    def increase(*key: str) -> float:
        return after.get(key, 0) - before.get(key, 0)

    passes = increase("ntx_passes_total", "prefill") + increase("ntx_passes_total", "decode")
    if not passes:
        return {}
    uses = {tier: increase("ntx_expert_uses_total", tier) for tier in _TIERS}
    total_uses = sum(uses.values())
    return {
        "passes": int(passes),
        "decoded_tokens": int(increase("ntx_pass_tokens_total", "decode")),
        "streamed_gb": {
            tier: increase("ntx_streamed_bytes_total", tier) / 1e9 for tier in _STREAMED_TIERS
        },
        "disk_wait_s": increase(*_DISK_WAIT) if _DISK_WAIT in after else None,
        "cpu_gb": increase("ntx_cpu_bytes_total") / 1e9,
        "expert_hit_rate": uses["vram"] / total_uses if total_uses else None,
    }
