"""`chat` with a script on stdin."""

import json
import os
import re

import pytest

from ntx_gds.cli.chat.file import load_chat, save_chat
from ntx_gds.errors import NtxError
from tests.support.program import ntx
from tests.support.scripted import write_scripted
from tests.support.tiny import write_tiny

USER = {"role": "user", "content": "天气 \x1b"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("model") / "m.gguf", ["**Yes**", ", Indeed."])


def prompts(result):
    return [
        (int(new), int(cached))
        for new, cached in re.findall(r"prompt (\d+) new, (\d+) cached", result.stderr)
    ]


def test_commands(model, tmp_path):
    script = (
        f"1\n\n2\n/save {tmp_path}/a\n/reset\n/system\n/system -\n /reset\n/save {tmp_path}/b\n"
    )
    script += f"/load {tmp_path}/a\n/system Be long\n/usr/bin\n/save {tmp_path}/a\n/exit\nnever"
    result = ntx("chat", "-m", model, "--system", "Be brief", stdin=script)
    assert result.stdout == "**Yes**, Indeed.\n" * 4 and "\nBe brief\n" in result.stderr
    saved = {name: json.loads((tmp_path / name).read_text()) for name in "ab"}
    assert (saved["a"]["format"], saved["a"]["version"]) == ("ntx-gds-chat", 1)
    assert [each["content"] for each in saved["a"]["messages"] if each["role"] != "assistant"] == [
        "Be long",
        "1",
        "2",
        "/usr/bin",
    ]
    assert [each["content"] for each in saved["b"]["messages"]] == [" /reset", "**Yes**, Indeed."]
    (first, _), (new, cached) = prompts(result)[:2]
    assert (
        cached == first + 2 and new == 21
    )  # the end of the answer, "2", and the template's text around it


def test_the_answer_is_generates(tmp_path):
    flags = (
        "-m",
        write_tiny(tmp_path / "m.gguf"),
        "-n",
        20,
        "--seed",
        3,
        "--top-k",
        9,
        "--system",
        "S",
    )
    assert ntx("chat", *flags, stdin="Hi\r\n").stdout == ntx("generate", *flags, "-p", "Hi").stdout


def test_reasoning_goes_to_stderr(tmp_path):
    model = write_scripted(tmp_path / "m.gguf", ["<think>", "Hmm.", "</think>", "\n\nYes."])
    result = ntx("chat", "-m", model, stdin="Hi")
    assert result.stdout == "Yes.\n" and "Hmm.\n" in result.stderr


def test_a_full_context_drops_turns_seldom_and_says_which(model, tmp_path):
    script = "".join(f"Q{number:02}\n" for number in range(40)) + f"/save {tmp_path}/chat"
    result = ntx("chat", "-m", model, "-c", 400, "-n", 10, "--system", "S", stdin=script)
    drops = re.findall(r'no longer sees (\d+) earlier turns: "Q(\d+)" to "Q(\d+)"', result.stderr)
    assert [
        number for _, first, last in drops for number in range(int(first), int(last) + 1)
    ] == list(range(sum(int(count) for count, *_ in drops)))
    assert 2 <= len(drops) <= 5 and sum(new > 30 for new, _ in prompts(result)[1:]) <= len(drops)
    assert max(map(sum, prompts(result))) + 10 < 400 and len(load_chat(tmp_path / "chat")) == 81


def test_an_answer_that_fills_the_context_says_so_and_the_chat_goes_on(tmp_path):
    model = write_scripted(tmp_path / "m.gguf", ["La"], endless=True)
    result = ntx("chat", "-m", model, "-c", 64, stdin="1\n2\n")
    assert result.stdout == f"{'La' * 45}\n" * 2 and result.stderr.count("was cut off") == 2


def test_a_prompt_cache_spares_a_loaded_chat_its_reading(model, tmp_path):
    flags = ("chat", "-m", model, "--prompt-cache", tmp_path / "cache")
    [(first, _)] = prompts(ntx(*flags, stdin=f"{'X' * 300}\n/save {tmp_path}/chat"))
    [(new, cached)] = prompts(ntx(*flags, stdin=f"/load {tmp_path}/chat\nMore"))
    assert cached >= first and new < 30


def test_a_mistake_ends_a_script(model, tmp_path):
    result = ntx("chat", "-m", model, stdin=f"/load {tmp_path}/missing\nHi\n", succeeds=False)
    assert not result.stdout and "No such file" in result.stderr
    bare = write_tiny(tmp_path / "bare.gguf", metadata={"tokenizer.chat_template": None})
    assert "no chat template" in ntx("chat", "-m", bare, succeeds=False).stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not a saved chat"),
        ("[" * 100_000, "not a saved chat"),
        ('{"messages": []}', "format: Field required"),
        ('{"format": "ntx-gds-chat", "version": 2}', "version 2"),
        (
            '{"format": "ntx-gds-chat", "version": 1, "messages": [{"role": "king", "content": ""}]}',
            "messages.0.role",
        ),
        (
            '{"format": "ntx-gds-chat", "version": 1, "messages": [{"role": "user", "content": "\\ud800"}]}',
            "JSON",
        ),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(tmp_path, text, said):
    (tmp_path / "chat").write_text(text)
    with pytest.raises(NtxError, match=said):
        load_chat(tmp_path / "chat")


def test_saving_destroys_nothing(tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    for name in ("notes", "pipe", "."):
        with pytest.raises(NtxError, match="left alone"):
            save_chat(tmp_path / name, [USER])
    save_chat(tmp_path / "chat", [USER])

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(NtxError, match="No space"):
        save_chat(tmp_path / "chat", [])
    assert load_chat(tmp_path / "chat") == [USER] and (tmp_path / "notes").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} == {"notes", "pipe", "chat"}
