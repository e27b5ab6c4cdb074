"""What a request gets where its line says nothing."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.jobs.requests import Request
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.responder import CHAT_URL, COMPLETIONS_URL, Responder
from ntx_gds.sampling.sampler import SamplerConfig

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")


@dataclass(frozen=True)
class Defaults:
    sampling: SamplerConfig = SamplerConfig()
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise NtxError(
                f"-n {self.max_tokens} leaves no room. Leave it out to generate until each answer ends."
            )

    def flags(self) -> dict[str, Any]:
        """For the job's record. None is a flag that was not given."""
        flags = {
            f"--{name.replace('_', '-')}": getattr(self.sampling, name)
            for name in (*_SAMPLING_FIELDS, "seed")
        }
        stops = list(self.stops) or None
        return flags | {
            "--max-tokens": self.max_tokens,
            "--stop": stops,
            "--system": self.system,
            "--raw": self.raw or None,
        }

    def check(self, responder: Responder) -> None:
        """Refuses options that would fail every line."""
        request = self.fill(Request(1, None, COMPLETIONS_URL, {"prompt": [0]}), 0)
        try:
            responder.accept(request.url, request.body)
        except RequestError as error:
            raise NtxError(f"Every request would fail with these options: {error}") from None

    def fill(self, request: Request, job_seed: int) -> Request:
        """A null counts as not set, and so does llama.cpp's seed of -1."""
        given = {key: value for key, value in request.body.items() if value is not None}
        body = {name: getattr(self.sampling, name) for name in _SAMPLING_FIELDS} | given
        if body.get("seed", -1) == -1:
            body["seed"] = line_seed(job_seed, request.line)
        if self.max_tokens is not None and "max_completion_tokens" not in body:
            body.setdefault("max_tokens", self.max_tokens)
        if self.stops:
            body.setdefault("stop", list(self.stops))
        if (
            self.system is not None
            and request.url == CHAT_URL
            and _lacks_system(body.get("messages"))
        ):
            body["messages"] = [{"role": "system", "content": self.system}, *body["messages"]]
        body.pop("stream", None)
        body.pop("stream_options", None)
        return replace(request, body=body)


def line_seed(job_seed: int, line: int) -> int:
    """Part of the record's format: a later release must resume with the same seeds."""
    return int.from_bytes(hashlib.sha256(f"{job_seed} {line}".encode()).digest()[:8], "little") >> 1


def _lacks_system(messages: object) -> bool:
    if not isinstance(messages, list) or not messages:
        return False
    return not any(
        isinstance(each, dict) and each.get("role") in ("system", "developer") for each in messages
    )
