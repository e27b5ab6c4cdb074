"""The file that /save writes and /load reads."""

import json
import os
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ntx_gds.errors import NtxError

FORMAT, VERSION = "ntx-gds-chat", 1
MAX_FILE_BYTES = 64 << 20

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
    """Replaces the file whole or not at all, and only if it is a saved chat. Only its owner can read it."""
    data = json.dumps(
        {"format": FORMAT, "version": VERSION, "messages": messages}, ensure_ascii=False, indent=1
    )
    try:
        if path.exists() and not _is_replaceable(path):
            raise NtxError(
                f"{path} exists and is not a saved chat, so it is left alone. Choose another name."
            )
        _replace(Path(os.path.realpath(path)), f"{data}\n".encode())
    except OSError as error:
        raise NtxError(f"cannot write {path}: {error.strerror}. Save it somewhere else.") from None


def load_chat(path: Path) -> list[Message]:
    try:
        data = _read(path)
        if (version := _Header.model_validate_json(data).version) != VERSION:
            raise NtxError(
                f"{path} has format version {version}, and this ntx-gds reads {VERSION}. Upgrade ntx-gds."
            )
        return [
            message.model_dump(exclude_none=True)
            for message in _Body.model_validate_json(data).messages
        ]
    except OSError as error:
        raise NtxError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise NtxError(
            f"{path} is not a saved chat ({place}: {first['msg']}). Name one that /save wrote."
        ) from None


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
        raise NtxError(
            f"{path} is not a plain file of at most {MAX_FILE_BYTES >> 20} MiB. Name one that /save wrote."
        )
    return path.read_bytes()


def _is_replaceable(path: Path) -> bool:
    try:
        return not (data := _read(path)) or bool(_Header.model_validate_json(data))
    except (NtxError, ValidationError):
        return False


def _replace(path: Path, data: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".ntx-gds-chat-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
