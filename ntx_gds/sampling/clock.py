"""A request's clock times its prefill and its decode, as its client would see them."""

import time


class RequestClock:
    """Counts wall time from a request's first pass, so time in the queue is left out."""

    def __init__(self) -> None:
        self.prefill_s = 0.0  # This ends with the first token.
        self.decode_s = 0.0
        self.decode_steps = 0  # This counts the tokens after the first, an end of turn included.
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    def start(self) -> None:
        """Notes that a pass is about to read the prompt. Only the first call counts."""
        if self._started_at is None:
            self._started_at = time.monotonic()

    def count_token(self) -> None:
        """Notes that a token has been sampled."""
        now = time.monotonic()
        if self._first_token_at is None:
            self._first_token_at = now
            self.prefill_s = now - (self._started_at or now)
        else:
            self.decode_s = now - self._first_token_at
            self.decode_steps += 1
