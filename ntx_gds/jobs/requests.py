"""Turns the input's lines into requests, or into the reasons why they are none."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ntx_gds.errors import NtxError
from ntx_gds.jobs.lines import MAX_LINE_CHARS, Line, LineFile
from ntx_gds.jobs.rows import CustomId, Failure
from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.openai.responder import CHAT_URL, COMPLETIONS_URL

MAX_ID_CHARS = 1024
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SNIFF_LINES = 20
_KEY_BYTES = 16


@dataclass(frozen=True)
class Request:
    line: int
    custom_id: CustomId
    url: str
    body: dict[str, Any]


class Requests:
    """Making one reads the whole file, to count the lines and find repeated ids. It keeps no line."""

    def __init__(self, file: LineFile, *, text_is_chat: bool) -> None:
        self._file, self._text_is_chat = file, text_is_chat
        self._is_json = _is_json(file)
        keys, numbers = bytearray(), bytearray()
        self.count = self.last_line = 0
        for line in file:
            self.count, self.last_line = self.count + 1, line.number
            if self._is_json and (custom_id := self._parse(line).custom_id) is not None:
                keys += hashlib.blake2b(
                    ascii(str(custom_id)).encode(), digest_size=_KEY_BYTES
                ).digest()
                numbers += line.number.to_bytes(8, "little")
        self._first_use = _repeats(keys, numbers)

    def read(self, wanted: Callable[[int], bool]) -> Iterator[Request | Failure]:
        """Those whose line number is wanted, in order."""
        for line in self._file:
            if not wanted(line.number):
                continue
            request = self._parse(line)
            if first := self._first_use.get(line.number):
                # The row has no custom_id, so that a join on it finds the first line's answer and nothing else.
                message = f"The custom_id {request.custom_id!r} is also on line {first}. Give each line its own."
                request = Failure(line.number, None, "duplicate_custom_id", message, "custom_id")
            yield request

    def _parse(self, line: Line) -> Request | Failure:
        custom_id: CustomId = f"line-{line.number}"
        try:
            self._check_text(line.text)
            fields = _parse_object(line.text) if self._is_json else self._from_text(line.text)
            custom_id = _take_id(fields, custom_id)
            return Request(line.number, custom_id, *_route(fields))
        except NtxError as error:
            return Failure(line.number, custom_id, "invalid_line", str(error))

    def _check_text(self, text: str) -> None:
        if len(text) > MAX_LINE_CHARS:
            raise NtxError(
                f"It is longer than the limit of {MAX_LINE_CHARS:,} characters. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise NtxError(
                f"It is not valid {self._file.encoding}. Save the file as UTF-8."
            ) from None

    def _from_text(self, text: str) -> dict[str, Any]:
        return (
            {"messages": [{"role": "user", "content": text}]}
            if self._text_is_chat
            else {"prompt": text}
        )


def _is_json(file: LineFile) -> bool:
    """By its name, or else by most of its first lines. Refuses a file that is neither JSON Lines nor text."""
    starts = [
        (line.text.strip()[:64], _looks_like_request(line.text))
        for line in islice(file, _SNIFF_LINES)
    ]
    if not starts:
        raise NtxError(f"{file.path} is empty. Put one request or prompt on each line.")
    first = "".join(starts[0][0].split())
    if "\0" in first and not first.startswith("{"):
        raise NtxError(
            f"{file.path} is not text. Unpack or export it, with one request or prompt on each line."
        )
    named = file.path.suffix.lower() in _JSON_SUFFIXES
    if named and (first == "[" or first.startswith("[{") and len(starts) == 1):
        raise NtxError(
            f"{file.path} is one JSON array. Put one request on each line, as `jq -c '.[]'` does."
        )
    return named or 2 * sum(is_request for _, is_request in starts) >= len(starts)


def _looks_like_request(text: str) -> bool:
    return text.lstrip().startswith("{") and any(
        f'"{key}"' in text for key in ("body", "prompt", "messages")
    )


def _parse_object(text: str) -> dict[str, Any]:
    if not isinstance(fields := parse_json(text), dict):
        raise NtxError('It is not a JSON object. Write it like {"prompt": "..."}.')
    return fields


def _take_id(fields: dict[str, Any], default: CustomId) -> CustomId:
    custom_id: CustomId = fields.pop("custom_id", None)
    if custom_id is None:
        return default
    if type(custom_id) not in (str, int) or len(str(custom_id)) > MAX_ID_CHARS:
        raise NtxError(
            f"Its custom_id is unusable. Give a string of up to {MAX_ID_CHARS:,} characters."
        )
    return custom_id


def _route(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    method, url, body = (
        fields.pop("method", "POST"),
        fields.pop("url", None),
        fields.get("body", fields),
    )
    if str(method).upper() != "POST":
        raise NtxError(f"Its method is {method!r:.40}. Use POST.")
    if not isinstance(body, dict) or (
        url is None and "messages" not in body and "prompt" not in body
    ):
        raise NtxError(
            'It holds no request. Give it "prompt", "messages", or an object with one of them as "body".'
        )
    if url is None:
        return CHAT_URL if "messages" in body else COMPLETIONS_URL, body
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise NtxError(f"Its url is {url!r:.80}. Use {CHAT_URL} or {COMPLETIONS_URL}.")
    return url, body


def _repeats(keys: bytearray, numbers: bytearray) -> dict[int, int]:
    """For each line whose key came before, the first line with it. Arrays take a tenth of a set's memory."""
    lines = np.frombuffer(numbers, "<i8")
    order = np.argsort(all_keys := np.frombuffer(keys, f"S{_KEY_BYTES}"), kind="stable")
    in_order, first_use = all_keys[order], dict[int, int]()
    for place in np.flatnonzero(in_order[1:] == in_order[:-1]):
        before, line = int(lines[order[place]]), int(lines[order[place + 1]])
        first_use[line] = first_use.get(before, before)
    return first_use
