"""Counts what this run of a job has done, and estimates the time that is left."""

import time
from dataclasses import dataclass, field

from ntx_gds.jobs.worker import Step

# Short answers finish first, so the expected length counts as this many finished answers.
_EXPECTATION_WEIGHT = 16
_JOULES_PER_WH = 3600

# These are the names that the APIs have in `usage`. Anthropic's counts cached tokens apart.
_PROMPT_COUNTS = (
    "prompt_tokens",
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
_ANSWER_COUNTS = ("completion_tokens", "output_tokens")


@dataclass
class JobStats:
    """Covers one run. `num_items` counts the items that had no row when the run began."""

    num_items: int
    expected_tokens_per_item: float = 0.0  # These are output tokens.
    num_finished: int = 0
    prompt_tokens: int = 0  # This and the next count finished answers only.
    completion_tokens: int = 0
    generated_tokens: int = 0  # This includes the tokens of unfinished answers.
    passes: int = 0
    pass_s: float = 0.0  # This is the total of all passes.
    cpu_bytes: int = 0  # The CPU's cores computed on these weights, beside a GPU.
    seconds: float = 0.0  # This runs from `start` to the latest step.
    joules: float | None = None
    _started_at: float = field(default_factory=time.monotonic)

    def start(self) -> None:
        self._started_at = time.monotonic()

    def add(self, step: Step) -> None:
        for result in step.results:
            if result.body is not None:
                usage = result.body["usage"]
                self.prompt_tokens += sum(usage.get(name) or 0 for name in _PROMPT_COUNTS)
                self.completion_tokens += sum(usage.get(name) or 0 for name in _ANSWER_COUNTS)
        self.num_finished += len(step.results)
        self.generated_tokens += step.generated_tokens
        self.passes += step.passes
        self.pass_s += step.pass_s
        self.cpu_bytes += step.cpu_bytes
        self.seconds = time.monotonic() - self._started_at

    @property
    def tok_s(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0

    @property
    def remaining_s(self) -> float | None:
        """Estimates the time left, or is None before the first token.

        It goes by tokens, since hundreds of answers can run for an hour and then end together.
        """
        if not self.tok_s:
            return None
        num_unfinished = self.num_items - self.num_finished
        weight = min(_EXPECTATION_WEIGHT, num_unfinished)
        weighted_tokens = self.completion_tokens + weight * self.expected_tokens_per_item
        tokens_per_item = weighted_tokens / (self.num_finished + weight)

        tokens_in_flight = self.generated_tokens - self.completion_tokens
        remaining_tokens = num_unfinished * tokens_per_item - tokens_in_flight
        return max(remaining_tokens, num_unfinished) / self.tok_s

    @property
    def energy_wh(self) -> float | None:
        return None if self.joules is None else self.joules / _JOULES_PER_WH

    @property
    def wh_per_1000_tokens(self) -> float | None:
        if self.joules is None or not self.generated_tokens:
            return None
        milliwatt_hours = self.joules / (_JOULES_PER_WH / 1000)
        return milliwatt_hours / self.generated_tokens
