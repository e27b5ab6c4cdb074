"""A saved chat is the JSON file that /save writes and /load reads."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ntx_gds.atomic_write import atomic_write
from ntx_gds.errors import NtxError
from ntx_gds.text_files import decode_text

FORMAT = "ntx-gds-chat"
VERSION = 1
MAX_FILE_MIB = 64
MAX_FILE_BYTES = MAX_FILE_MIB << 20

_OWNER_ONLY = 0o600

Message = dict[str, str]


class _Header(BaseModel):
    format: Literal["ntx-gds-chat"]
    version: int


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning_content: str | None = None


class _Body(BaseModel):
    messages: list[_Message]


def save_chat(path: Path, messages: list[Message]) -> None:
    """Writes the file atomically, for only its owner to read.

    It replaces an existing file only if that is empty or a saved chat, and never widens its mode.
    """
    fields = {"format": FORMAT, "version": VERSION, "messages": messages}
    text = json.dumps(fields, ensure_ascii=False, indent=1)
    try:
        if path.exists() and not _is_replaceable(path):
            raise NtxError(
                f"{path} exists and is not a saved chat, so it is left alone. Choose another name."
            )
        _write_private(path, f"{text}\n".encode())
    except OSError as error:
        raise NtxError(f"cannot write {path}: {error.strerror}. Save it somewhere else.") from None


def load_chat(path: Path) -> list[Message]:
    """Reads a saved chat. Raises NtxError for any other file."""
    try:
        text = _read(path)
        version = _Header.model_validate_json(text).version
        if version != VERSION:
            raise NtxError(
                f"{path} has format version {version}, and this ntx-gds reads {VERSION}. "
                "Upgrade ntx-gds."
            )
        body = _Body.model_validate_json(text)
    except OSError as error:
        raise NtxError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(str(part) for part in problem["loc"]) or "the file"
        raise NtxError(
            f"{path} is not a saved chat ({location}: {problem['msg']}). Name one that /save wrote."
        ) from None
    return [message.model_dump(exclude_none=True) for message in body.messages]


def _read(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
        raise NtxError(
            f"{path} is not a plain file of at most {MAX_FILE_MIB} MiB. Name one that /save wrote."
        )
    return decode_text(path.read_bytes(), str(path))


def _is_replaceable(path: Path) -> bool:
    try:
        text = _read(path)
        if text:
            _Header.model_validate_json(text)
    except (NtxError, ValidationError):
        return False
    return True


def _write_private(path: Path, data: bytes) -> None:
    target = Path(os.path.realpath(path))  # A symbolic link is written through, not replaced.
    # The temporary name leaves out the file's own, which may already be as long as a name can be.
    partial = target.with_name(f".ntx-gds-chat-{uuid.uuid4().hex}")
    mode = _OWNER_ONLY
    with suppress(FileNotFoundError):
        mode &= target.stat().st_mode
    with atomic_write(target, mode=mode, fsync=True, partial=partial) as file:
        file.write(data)
