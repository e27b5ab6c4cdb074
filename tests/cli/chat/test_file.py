"""Tests the file that /save writes and /load reads."""

import errno
import json
import os
from pathlib import Path

import pytest

from ntx_gds.cli.chat.file import load_chat, save_chat
from ntx_gds.errors import NtxError
from tests.support.text_samples import ENCODINGS, encode

USER = {"role": "user", "content": "天气 \x1b"}
SAVED_BY_RELEASE = Path(__file__).parent / "version_1.json"


def chat_with(message):
    return json.dumps({"format": "ntx-gds-chat", "version": 1, "messages": [message]})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "not a saved chat"),
        ("[" * 100_000, "not a saved chat"),
        ('{"messages": []}', "format: Field required"),
        ('{"format": "ntx-gds-chat", "version": 2}', "version 2"),
        (chat_with({"role": "king", "content": ""}), "messages.0.role"),
        (chat_with({"role": "user", "content": "\ud800"}), "JSON"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(tmp_path, text, reason):
    (tmp_path / "chat").write_text(text)
    with pytest.raises(NtxError, match=reason):
        load_chat(tmp_path / "chat")


def test_saving_destroys_nothing(tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    for name in ("notes", "pipe", "."):
        with pytest.raises(NtxError, match="left alone"):
            save_chat(tmp_path / name, [USER])
    save_chat(tmp_path / "chat", [USER])

    def fail_with_full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    with pytest.raises(NtxError, match="No space"):
        save_chat(tmp_path / "chat", [])
    assert load_chat(tmp_path / "chat") == [USER]
    assert (tmp_path / "notes").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"notes", "pipe", "chat"}


def test_a_chat_is_saved_privately_through_a_link_and_under_a_long_name(tmp_path):
    target = tmp_path / ("x" * 255)
    link = tmp_path / "link"
    link.symlink_to(target)
    save_chat(link, [USER])
    assert link.is_symlink()
    assert load_chat(target) == [USER]
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("old_mode", "new_mode"), [(0o400, 0o400), (0o600, 0o600), (0o644, 0o600)])
def test_saving_over_a_chat_never_widens_its_mode(tmp_path, old_mode, new_mode):
    path = tmp_path / "chat"
    save_chat(path, [])
    path.chmod(old_mode)
    save_chat(path, [USER])
    assert path.stat().st_mode & 0o777 == new_mode
    assert load_chat(path) == [USER]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_chat_that_an_editor_saved_again_loads_and_is_replaced(tmp_path, encoding):
    path = tmp_path / "chat"
    save_chat(path, [USER])
    path.write_bytes(encode(path.read_text().replace("\n", "\r\n"), encoding))
    assert load_chat(path) == [USER]
    save_chat(path, [USER, USER])
    assert load_chat(path) == [USER, USER]


def test_a_chat_in_a_code_page_is_refused(tmp_path):
    text = SAVED_BY_RELEASE.read_text()
    (tmp_path / "chat").write_text(text, encoding="cp1252", errors="replace")
    with pytest.raises(NtxError, match="Windows-1252"):
        load_chat(tmp_path / "chat")


def test_a_chat_of_version_1_loads_whole():
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hmm."}
    assert load_chat(SAVED_BY_RELEASE) == [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "café 天气"},
        answer,
        {"role": "user", "content": "a\0b \ufffd"},
        answer,
    ]
