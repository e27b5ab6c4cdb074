"""What this run of a job has done so far."""

import time
from dataclasses import dataclass, field

from ntx_gds.jobs.rows import Answer
from ntx_gds.jobs.worker import Step

_GUESS_WEIGHT = 16  # short answers finish first, so the guess counts for this many of them


@dataclass
class Tally:
    lines: int  # that were left when the run began
    guessed_tokens: float = 0.0  # generated for each line
    finished: int = 0
    prompt_tokens: int = 0  # these two are of finished answers
    completion_tokens: int = 0
    generated_tokens: int = 0  # those of unfinished answers too
    passes: int = 0
    pass_s: float = 0.0
    seconds: float = 0.0  # since an engine was loaded
    joules: float | None = None
    _started: float = field(default_factory=time.monotonic)

    def start(self) -> None:
        self._started = time.monotonic()

    def add(self, step: Step) -> None:
        usages = [result.body["usage"] for result in step.results if isinstance(result, Answer)]
        self.finished += len(step.results)
        self.prompt_tokens += sum(usage["prompt_tokens"] for usage in usages)
        self.completion_tokens += sum(usage["completion_tokens"] for usage in usages)
        self.generated_tokens += step.generated_tokens
        self.passes += step.passes
        self.pass_s += step.pass_s
        self.seconds = time.monotonic() - self._started

    @property
    def tok_s(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0

    @property
    def left_s(self) -> float | None:
        """By tokens, since hundreds of answers can run for an hour and then end together."""
        if not self.tok_s:
            return None
        left = self.lines - self.finished
        weight = min(_GUESS_WEIGHT, left)
        mean = (self.completion_tokens + weight * self.guessed_tokens) / (self.finished + weight)
        return (
            max(left * mean - (self.generated_tokens - self.completion_tokens), left) / self.tok_s
        )

    @property
    def wh_per_1000_tokens(self) -> float | None:
        return (
            self.joules / 3.6 / self.generated_tokens
            if self.joules is not None and self.generated_tokens
            else None
        )
