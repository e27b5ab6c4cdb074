"""The command's options fill in whatever a request of the input leaves out."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.jobs.rows import BatchItem, Label
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.responder import CHAT_URL, COMPLETIONS_URL, Responder
from ntx_gds.sampling.sampler import SamplerConfig

_RANDOM_SEED = -1  # llama.cpp's clients send this to ask for any seed.

# Each of these flags yields to a field of the request.
_FIELDS_BY_FLAG = {
    "--temperature": ("temperature",),
    "--top-k": ("top_k",),
    "--top-p": ("top_p",),
    "--min-p": ("min_p",),
    "--repeat-penalty": ("repeat_penalty",),
    "--seed": ("seed",),
    "--max-tokens": ("max_completion_tokens", "max_tokens"),
    "--stop": ("stop",),
    "--json-schema": ("response_format",),
}


@dataclass(frozen=True)
class JobDefaults:
    """Holds the options that apply to every item which does not set its own."""

    sampling: SamplerConfig = SamplerConfig()
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    system: str | None = None
    raw: bool = False
    json_schema: dict[str, Any] | None = None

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
            "--json-schema": self.json_schema,
        }

    def check(self, responder: Responder) -> None:
        """Refuses options that would fail every line, by trying them on a prompt of one token."""
        label = Label(number=1, line=1, custom_id=None)
        trial = BatchItem(label, COMPLETIONS_URL, {"prompt": [0]})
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
            body["seed"] = item_seed(job_seed, item.label.number)
        has_own_max_tokens = any(field in body for field in _FIELDS_BY_FLAG["--max-tokens"])
        takes_max_tokens = self.max_tokens is not None and not has_own_max_tokens
        if takes_max_tokens:
            body["max_tokens"] = self.max_tokens
        if self.stops:
            body.setdefault("stop", list(self.stops))
        if self.json_schema is not None:
            response_format = {"type": "json_schema", "json_schema": {"schema": self.json_schema}}
            body.setdefault("response_format", response_format)
        is_chat = item.url == CHAT_URL
        if self.system is not None and is_chat and _lacks_system_message(body.get("messages")):
            system_message = {"role": "system", "content": self.system}
            body["messages"] = [system_message, *body["messages"]]
        body.pop("stream", None)
        body.pop("stream_options", None)
        return replace(item, body=body, has_default_max_tokens=takes_max_tokens)

    def describe_ignored(self, item: BatchItem) -> list[str]:
        """Returns the end of a warning for each given option that this item does not take."""
        warnings = []
        for flag in self._given_flags:
            for field in _FIELDS_BY_FLAG.get(flag, ()):
                value = item.body.get(field)
                asks_for_any_seed = field == "seed" and value == _RANDOM_SEED
                if value is not None and not asks_for_any_seed:
                    warnings.append(
                        f'{flag} is ignored, since they set "{field}". Remove that to apply it.'
                    )
                    break

        is_chat = item.url == CHAT_URL
        if self.system is not None and not is_chat:
            warnings.append(
                '--system is ignored, since "prompt" is continued with no chat template. '
                'Write them as {"messages": [{"role": "user", "content": "..."}]}.'
            )
        if self.system is not None and is_chat and _has_system_message(item.body.get("messages")):
            warnings.append(
                "--system is ignored, since they have a system message. Remove that to apply it."
            )
        if self.raw and is_chat:
            warnings.append(
                '--raw is ignored, since "messages" takes the chat template. '
                'Write them as {"prompt": "..."}.'
            )
        return warnings

    @cached_property
    def _given_flags(self) -> list[str]:
        unset = JobDefaults().flags()
        return [flag for flag, value in self.flags().items() if value != unset[flag]]


def item_seed(job_seed: int, number: int) -> int:
    """Derives an item's 63-bit seed. It must never change, since later releases resume old jobs."""
    digest = hashlib.sha256(f"{job_seed} {number}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def _lacks_system_message(messages: object) -> bool:
    """Tells whether a chat needs the default. A malformed chat is left for the API to refuse."""
    return isinstance(messages, list) and bool(messages) and not _has_system_message(messages)


def _has_system_message(messages: object) -> bool:
    if not isinstance(messages, list):
        return False
    roles = [message.get("role") for message in messages if isinstance(message, dict)]
    return "system" in roles or "developer" in roles
