"""The command's options fill in whatever a line of the input leaves out."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.jobs.items import BatchItem
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.responder import CHAT_URL, COMPLETIONS_URL, Responder
from ntx_gds.sampling.sampler import SamplerConfig

_RANDOM_SEED = -1  # llama.cpp's clients send this to ask for any seed.


@dataclass(frozen=True)
class JobDefaults:
    """Holds the options that apply to every item which does not set its own."""

    sampling: SamplerConfig = SamplerConfig()
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise NtxError(
                f"-n {self.max_tokens} leaves no room. "
                "Leave it out to generate until each answer ends."
            )

    def flags(self) -> dict[str, Any]:
        """Returns the options as the job record stores them. A flag that was not given is None."""
        return {
            "--temperature": self.sampling.temperature,
            "--top-k": self.sampling.top_k,
            "--top-p": self.sampling.top_p,
            "--min-p": self.sampling.min_p,
            "--repeat-penalty": self.sampling.repeat_penalty,
            "--seed": self.sampling.seed,
            "--max-tokens": self.max_tokens,
            "--stop": list(self.stops) or None,
            "--system": self.system,
            "--raw": self.raw or None,
        }

    def check(self, responder: Responder) -> None:
        """Refuses options that would fail every line, by trying them on a prompt of one token."""
        trial = BatchItem(line=1, custom_id=None, url=COMPLETIONS_URL, body={"prompt": [0]})
        trial = self.fill(trial, job_seed=0)
        try:
            responder.accept(trial.url, trial.body)
        except RequestError as error:
            raise NtxError(f"Every request would fail with these options: {error}") from None

    def fill(self, item: BatchItem, job_seed: int) -> BatchItem:
        """Returns a copy of the item with the defaults filled in. A null counts as not set."""
        body: dict[str, Any] = {
            "temperature": self.sampling.temperature,
            "top_k": self.sampling.top_k,
            "top_p": self.sampling.top_p,
            "min_p": self.sampling.min_p,
            "repeat_penalty": self.sampling.repeat_penalty,
        }
        for key, value in item.body.items():
            if value is not None:
                body[key] = value

        if body.get("seed", _RANDOM_SEED) == _RANDOM_SEED:
            body["seed"] = line_seed(job_seed, item.line)
        if self.max_tokens is not None and "max_completion_tokens" not in body:
            body.setdefault("max_tokens", self.max_tokens)
        if self.stops:
            body.setdefault("stop", list(self.stops))
        is_chat = item.url == CHAT_URL
        if self.system is not None and is_chat and _lacks_system_message(body.get("messages")):
            system_message = {"role": "system", "content": self.system}
            body["messages"] = [system_message, *body["messages"]]
        body.pop("stream", None)
        body.pop("stream_options", None)
        return replace(item, body=body)


def line_seed(job_seed: int, line: int) -> int:
    """Derives a line's 63-bit seed. It must never change, since later releases resume old jobs."""
    digest = hashlib.sha256(f"{job_seed} {line}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def _lacks_system_message(messages: object) -> bool:
    """Tells whether a chat needs the default. A malformed chat is left for the API to refuse."""
    if not isinstance(messages, list) or not messages:
        return False
    roles = [message.get("role") for message in messages if isinstance(message, dict)]
    return "system" not in roles and "developer" not in roles
