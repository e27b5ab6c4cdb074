"""Times streamed completions, and reads our server's metrics."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from tools.bench.talk.server import HOST, SideFailed

API_KEY = "bench"

# The keys are a metric's name and its label's value, such as ("ntx_passes_total", "decode").
Metrics = dict[tuple[str, ...], float]

# Both servers get every setting, since their defaults differ.
_SAMPLING = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "seed": 0}
_HEADERS = {"authorization": f"Bearer {API_KEY}", "content-type": "application/json"}
_MAX_ERROR_BYTES = 500
MAX_DECODE_S = 30


@dataclass
class Answer:
    """Describes one completion. `cached_tokens` is None if it was abandoned."""

    tokens: int
    cached_tokens: int | None
    first_token_s: float
    decode_s: float  # This runs from the first token to the last.

    @property
    def decode_tok_s(self) -> float | None:
        if self.tokens < 2 or not self.decode_s:
            return None
        return (self.tokens - 1) / self.decode_s


class Client:
    """Talks to a server on this machine. `fields` go into the body of every request.

    An answer is abandoned after `max_decode_s`, and its rate is that of the tokens so far.
    """

    def __init__(
        self, port: int, fields: dict[str, Any], timeout_s: float, max_decode_s: float
    ) -> None:
        self._port = port
        self._fields = fields
        self._timeout_s = timeout_s
        self._max_decode_s = max_decode_s

    def complete(
        self,
        prompt: list[int],
        max_tokens: int,
        on_first_token: Callable[[], None] = lambda: None,
    ) -> Answer:
        """Streams a completion, and blocks until it ends. Several threads may call it at once."""
        body = {
            "model": "any",
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **_SAMPLING,
            **self._fields,
        }
        encoded_body = json.dumps(body)
        started = time.perf_counter()
        with self._request("POST", "/v1/completions", encoded_body) as response:
            return read_answer(_events(response), started, on_first_token, self._max_decode_s)

    def metrics(self) -> Metrics:
        """Returns every sample of /metrics."""
        with self._request("GET", "/metrics") as response:
            text = response.read().decode()
        samples: Metrics = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                samples[sample.name, *sample.labels.values()] = sample.value
        return samples

    @contextmanager
    def _request(self, method: str, url: str, body: str | None = None) -> Iterator[HTTPResponse]:
        try:
            with closing(HTTPConnection(HOST, self._port, timeout=self._timeout_s)) as connection:
                connection.request(method, url, body, _HEADERS)
                with connection.getresponse() as response:
                    if response.status != 200:
                        message = response.read(_MAX_ERROR_BYTES).decode(errors="replace")
                        raise SideFailed(f"{url} answered {response.status}: {message}")
                    yield response
        except (OSError, HTTPException) as error:
            raise SideFailed(f"the connection broke: {error!r}") from error


def read_answer(
    events: Iterator[tuple[float, Any]],
    started: float,
    on_first_token: Callable[[], None],
    max_decode_s: float = MAX_DECODE_S,
) -> Answer:
    """Reads the events of a stream, each of which comes with its time of arrival."""
    token_times: list[float] = []
    for arrived, event in events:
        if "error" in event:
            raise SideFailed(f"the answer broke off: {event['error']}")

        # The last token may have no text.
        if any(choice["text"] or choice["finish_reason"] for choice in event["choices"]):
            token_times.append(arrived)
            if len(token_times) == 1:
                on_first_token()
        if not token_times:
            continue

        first_token_s = token_times[0] - started
        decode_s = token_times[-1] - token_times[0]
        usage = event.get("usage")
        if usage:
            cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            return Answer(usage["completion_tokens"], cached_tokens, first_token_s, decode_s)
        if decode_s > max_decode_s:
            # At so low a rate, both servers send each token as an event of its own.
            return Answer(len(token_times), None, first_token_s, decode_s)
    raise SideFailed("the answer broke off")


def _events(response: HTTPResponse) -> Iterator[tuple[float, Any]]:
    for line in response:
        if line.startswith(b"data: {"):
            yield time.perf_counter(), json.loads(line.removeprefix(b"data: "))
