"""Parses an entry of the input into a batch item, or into the failure that says why it is none."""

from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.jobs.bodies import BATCH_URLS
from ntx_gds.jobs.input.file import MAX_ENTRY_CHARS, Entry, InputFile
from ntx_gds.jobs.input.layout import Layout
from ntx_gds.jobs.rows import BatchItem, CustomId, Failure, Label
from ntx_gds.protocol.responder import CHAT_URL, COMPLETIONS_URL, MESSAGES_URL, RESPONSES_URL
from ntx_gds.protocol.validation.body import parse_json

MAX_ID_CHARS = 1024


def parse_entry(
    entry: Entry, number: int, layout: Layout, file: InputFile, *, text_is_chat: bool
) -> BatchItem | Failure:
    """With `text_is_chat`, plain text is a user's message, and otherwise a raw prompt."""
    custom_id: CustomId = f"line-{number}" if layout.kind == "lines" else f"request-{number}"
    try:
        _check_text(entry.text, file)
        fields = _parse_fields(entry, layout, text_is_chat=text_is_chat)
        custom_id = _pop_custom_id(fields, default=custom_id)
        if entry.problem:
            raise NtxError(entry.problem)
        url, body = _url_and_body(fields)
    except NtxError as error:
        return Failure(Label(number, entry.line, custom_id), "invalid_line", str(error))
    return BatchItem(Label(number, entry.line, custom_id), url, body)


def _check_text(text: str, file: InputFile) -> None:
    if len(text) > MAX_ENTRY_CHARS:
        raise NtxError(
            f"It is longer than the limit of {MAX_ENTRY_CHARS:,} characters. Shorten it."
        )
    problem = file.describe_bad_text(text)
    if problem:
        raise NtxError(f"It {problem}.")


def _parse_fields(entry: Entry, layout: Layout, *, text_is_chat: bool) -> dict[str, Any]:
    if not layout.is_json:
        return {"custom_id": entry.custom_id, **_text_body(entry.text, is_chat=text_is_chat)}

    value = parse_json(entry.text)
    if isinstance(value, dict):
        return value
    if not isinstance(value, str) or layout.kind != "document":
        raise NtxError('It is not a JSON object. Write it like {"prompt": "..."}.')
    if not value.strip():
        raise NtxError("It is an empty string. Fill it in, or remove it.")
    return _text_body(value, is_chat=text_is_chat)


def _text_body(text: str, *, is_chat: bool) -> dict[str, Any]:
    if is_chat:
        return {"messages": [{"role": "user", "content": text}]}
    return {"prompt": text}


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
    """Takes OpenAI's or Anthropic's form for batches, or a bare body, whose keys pick its URL."""
    method = fields.pop("method", "POST")
    url = fields.pop("url", None)
    body = fields.get("body", fields)
    if str(method).upper() != "POST":
        raise NtxError(f"Its method is {method!r:.40}. Use POST.")

    if url is None and isinstance(body, dict):
        url = _infer_url(body)
    if url is None and _is_anthropic_request(fields):
        url = MESSAGES_URL
        body = fields["params"]
    if url is None or not isinstance(body, dict):
        raise NtxError(
            'It holds no request. Give it "prompt", "messages", '
            'or an object with one of them as "body".'
        )
    if url not in BATCH_URLS:
        raise NtxError(f"Its url is {url!r:.80}. Use one of {', '.join(BATCH_URLS)}.")
    if url == RESPONSES_URL and body.get("previous_response_id") is not None:
        raise NtxError(
            "It has previous_response_id, but a batch keeps no responses, and answers its "
            'requests in any order. Put the whole conversation in "input".'
        )
    return url, body


def _is_anthropic_request(fields: dict[str, Any]) -> bool:
    params = fields.get("params")
    return isinstance(params, dict) and "messages" in params


def _infer_url(body: dict[str, Any]) -> str | None:
    if "messages" in body:
        return CHAT_URL
    if "prompt" in body:
        return COMPLETIONS_URL
    return None
