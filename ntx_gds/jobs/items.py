"""Parses each line of the input into a batch item, or into the failure that says why it is none."""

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
_REQUEST_KEYS = ('"body"', '"prompt"', '"messages"')
_SNIFF_LINES = 20
_SNIFF_CHARS = 64
_ID_HASH_BYTES = 16


@dataclass(frozen=True)
class BatchItem:
    """An item is one line of the input. It holds the URL and the body of an API request."""

    line: int
    custom_id: CustomId
    url: str
    body: dict[str, Any]


class ItemReader:
    """Reads items from JSON Lines, or from text with one prompt on each line.

    Making one reads the whole file, to count the items and find repeated ids. It keeps no line in
    memory. With `text_is_chat`, a line of text is a user's message, and otherwise a raw prompt.
    """

    def __init__(self, file: LineFile, *, text_is_chat: bool) -> None:
        self._file = file
        self._text_is_chat = text_is_chat
        self._is_json = _is_json_lines(file)
        self.num_items = 0  # This counts invalid lines too, but not blank ones.
        self.last_line = 0

        ids = _IdIndex()
        for line in file:
            self.num_items += 1
            self.last_line = line.number
            if self._is_json:
                ids.add(self._parse(line).custom_id, line.number)
        self._first_line_with_id = ids.find_duplicates()

    def read(self, wants_line: Callable[[int], bool]) -> Iterator[BatchItem | Failure]:
        """Parses the lines whose numbers are wanted, in order."""
        for line in self._file:
            if not wants_line(line.number):
                continue
            parsed = self._parse(line)
            first_line = self._first_line_with_id.get(line.number)
            if first_line is None:
                yield parsed
            else:
                yield _duplicate_id_failure(line.number, parsed.custom_id, first_line)

    def _parse(self, line: Line) -> BatchItem | Failure:
        custom_id: CustomId = f"line-{line.number}"
        try:
            self._check_text(line.text)
            fields = self._parse_fields(line.text)
            custom_id = _pop_custom_id(fields, default=custom_id)
            url, body = _url_and_body(fields)
        except NtxError as error:
            return Failure(line.number, custom_id, code="invalid_line", message=str(error))
        return BatchItem(line.number, custom_id, url, body)

    def _check_text(self, text: str) -> None:
        if len(text) > MAX_LINE_CHARS:
            raise NtxError(
                f"It is longer than the limit of {MAX_LINE_CHARS:,} characters. Shorten it."
            )
        try:
            text.encode()  # This fails on the surrogate with which LineFile marks bad bytes.
        except UnicodeEncodeError:
            raise NtxError(
                f"It is not valid {self._file.encoding}. Save the file as UTF-8."
            ) from None

    def _parse_fields(self, text: str) -> dict[str, Any]:
        if self._is_json:
            return _parse_object(text)
        if self._text_is_chat:
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}


class _IdIndex:
    """Finds repeated custom ids. Its packed arrays take a tenth of the memory of a set."""

    def __init__(self) -> None:
        self._hashes = bytearray()
        self._lines = bytearray()  # These are little-endian int64.

    def add(self, custom_id: CustomId, line: int) -> None:
        if custom_id is None:
            return
        id_bytes = ascii(str(custom_id)).encode()
        self._hashes += hashlib.blake2b(id_bytes, digest_size=_ID_HASH_BYTES).digest()
        self._lines += line.to_bytes(8, "little")

    def find_duplicates(self) -> dict[int, int]:
        """Maps each line whose id came before to the first line with that id."""
        hashes = np.frombuffer(self._hashes, f"S{_ID_HASH_BYTES}")
        lines = np.frombuffer(self._lines, "<i8")
        order = np.argsort(hashes, kind="stable")  # Equal ids stay in the order of their lines.
        sorted_hashes = hashes[order]
        equals_next = sorted_hashes[:-1] == sorted_hashes[1:]

        first_lines: dict[int, int] = {}
        for index in np.flatnonzero(equals_next):
            earlier_line = int(lines[order[index]])
            later_line = int(lines[order[index + 1]])
            first_lines[later_line] = first_lines.get(earlier_line, earlier_line)
        return first_lines


def _duplicate_id_failure(line: int, custom_id: CustomId, first_line: int) -> Failure:
    # The row gets no custom_id, so that a join on the id finds only the first line's answer.
    message = f"The custom_id {custom_id!r} is also on line {first_line}. Give each line its own."
    return Failure(
        line, custom_id=None, code="duplicate_custom_id", message=message, param="custom_id"
    )


def _is_json_lines(file: LineFile) -> bool:
    """Decides by the file's name, or else by whether half of its first lines look like requests.

    Raises NtxError for a file that is neither JSON Lines nor text.
    """
    line_starts = []
    num_requests = 0
    for line in islice(file, _SNIFF_LINES):
        line_starts.append(line.text.strip()[:_SNIFF_CHARS])
        if _looks_like_request(line.text):
            num_requests += 1
    if not line_starts:
        raise NtxError(f"{file.path} is empty. Put one request or prompt on each line.")

    first_start = "".join(line_starts[0].split())
    if "\0" in first_start and not first_start.startswith("{"):
        raise NtxError(
            f"{file.path} is not text. "
            "Unpack or export it, with one request or prompt on each line."
        )
    if file.path.suffix.lower() not in _JSON_SUFFIXES:
        return 2 * num_requests >= len(line_starts)

    is_indented_array = first_start == "["
    is_one_line_array = first_start.startswith("[{") and len(line_starts) == 1
    if is_indented_array or is_one_line_array:
        raise NtxError(
            f"{file.path} is one JSON array. Put one request on each line, as `jq -c '.[]'` does."
        )
    return True


def _looks_like_request(text: str) -> bool:
    return text.lstrip().startswith("{") and any(key in text for key in _REQUEST_KEYS)


def _parse_object(text: str) -> dict[str, Any]:
    fields = parse_json(text)
    if not isinstance(fields, dict):
        raise NtxError('It is not a JSON object. Write it like {"prompt": "..."}.')
    return fields


def _pop_custom_id(fields: dict[str, Any], default: CustomId) -> CustomId:
    custom_id: CustomId = fields.pop("custom_id", None)
    if custom_id is None:
        return default
    if type(custom_id) not in (str, int) or len(str(custom_id)) > MAX_ID_CHARS:
        raise NtxError(
            f"Its custom_id is unusable. Give a string of up to {MAX_ID_CHARS:,} characters."
        )
    return custom_id


def _url_and_body(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Takes a line in the OpenAI Batch API's form, or a bare body, whose keys then pick the URL."""
    method = fields.pop("method", "POST")
    url = fields.pop("url", None)
    body = fields.get("body", fields)
    if str(method).upper() != "POST":
        raise NtxError(f"Its method is {method!r:.40}. Use POST.")

    if url is None and isinstance(body, dict):
        url = _infer_url(body)
    if url is None or not isinstance(body, dict):
        raise NtxError(
            'It holds no request. Give it "prompt", "messages", '
            'or an object with one of them as "body".'
        )
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise NtxError(f"Its url is {url!r:.80}. Use {CHAT_URL} or {COMPLETIONS_URL}.")
    return url, body


def _infer_url(body: dict[str, Any]) -> str | None:
    if "messages" in body:
        return CHAT_URL
    if "prompt" in body:
        return COMPLETIONS_URL
    return None
