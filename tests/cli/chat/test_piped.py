"""Runs `chat` with a script on stdin."""

import json
import re
import subprocess
from typing import NamedTuple

import pytest

from ntx_gds.cli.chat.file import load_chat
from tests.support.program import COMMAND, ROOT, ntx
from tests.support.scripted import write_scripted
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("model") / "m.gguf", ["**Yes**", ", Indeed."])


class PromptSize(NamedTuple):
    new: int
    cached: int


def prompt_sizes(result):
    """Reads the size of each turn's prompt from the summary lines."""
    found = re.findall(r"prompt (\d+) new, (\d+) cached", result.stderr)
    return [PromptSize(int(new), int(cached)) for new, cached in found]


def test_commands(model, tmp_path):
    script = [
        "1",
        "",
        "2",
        f"/save {tmp_path}/a",
        "/reset",
        "/system",
        "/system -",
        " /reset",
        f"/save {tmp_path}/b",
        f"/load {tmp_path}/a",
        "/system Be long",
        "/usr/bin",
        f"/save {tmp_path}/a",
        "/exit",
        "never",
    ]
    result = ntx("chat", "-m", model, "--system", "Be brief", stdin="\n".join(script))
    assert result.stdout == "**Yes**, Indeed.\n" * 4
    assert "\nBe brief\n" in result.stderr

    chat_a = json.loads((tmp_path / "a").read_text())
    assert chat_a["format"] == "ntx-gds-chat"
    assert chat_a["version"] == 1
    inputs = [message for message in chat_a["messages"] if message["role"] != "assistant"]
    assert [message["content"] for message in inputs] == ["Be long", "1", "2", "/usr/bin"]
    chat_b = json.loads((tmp_path / "b").read_text())
    assert [message["content"] for message in chat_b["messages"]] == [" /reset", "**Yes**, Indeed."]

    first, second = prompt_sizes(result)[:2]
    assert second.cached == first.new + 2
    assert second.new == 21  # These are the answer's end, "2", and the template's text around it.


def test_chat_answers_as_generate_does(tmp_path):
    model = write_tiny(tmp_path / "m.gguf")
    flags = ["-m", model, "-n", 20, "--seed", 3, "--top-k", 9, "--system", "S"]
    assert ntx("chat", *flags, stdin="Hi\r\n").stdout == ntx("generate", *flags, "-p", "Hi").stdout


def test_reasoning_goes_to_stderr(tmp_path):
    model = write_scripted(tmp_path / "m.gguf", ["<think>", "Hmm.", "</think>", "\n\nYes."])
    result = ntx("chat", "-m", model, stdin="Hi")
    assert result.stdout == "Yes.\n"
    assert "Hmm.\n" in result.stderr


def test_a_full_context_drops_turns_seldom_and_says_which(model, tmp_path):
    script = "".join(f"Q{number:02}\n" for number in range(40)) + f"/save {tmp_path}/chat"
    result = ntx("chat", "-m", model, "-c", 400, "-n", 10, "--system", "S", stdin=script)

    drops = re.findall(r'no longer sees (\d+) earlier turns: "Q(\d+)" to "Q(\d+)"', result.stderr)
    assert 2 <= len(drops) <= 5
    num_dropped = 0
    dropped_turns = []
    for count, first, last in drops:
        num_dropped += int(count)
        dropped_turns += range(int(first), int(last) + 1)
    assert dropped_turns == list(range(num_dropped))

    sizes = prompt_sizes(result)
    long_prefills = [size for size in sizes[1:] if size.new > 30]
    assert len(long_prefills) <= len(drops)
    assert max(size.new + size.cached for size in sizes) + 10 < 400
    assert len(load_chat(tmp_path / "chat")) == 81


def test_an_answer_that_fills_the_context_says_so_and_the_chat_goes_on(tmp_path):
    model = write_scripted(tmp_path / "m.gguf", ["La"], endless=True)
    result = ntx("chat", "-m", model, "-c", 64, stdin="1\n2\n")
    assert result.stdout == f"{'La' * 45}\n" * 2
    assert result.stderr.count("was cut off") == 2


def test_a_prompt_cache_spares_a_loaded_chat_its_prefill(model, tmp_path):
    command = ["chat", "-m", model, "--prompt-cache", tmp_path / "cache"]
    [saved] = prompt_sizes(ntx(*command, stdin=f"{'X' * 300}\n/save {tmp_path}/chat"))
    [loaded] = prompt_sizes(ntx(*command, stdin=f"/load {tmp_path}/chat\nMore"))
    assert loaded.cached >= saved.new
    assert loaded.new < 30


def test_a_mistake_ends_a_script(model, tmp_path):
    result = ntx("chat", "-m", model, stdin=f"/load {tmp_path}/missing\nHi\n", succeeds=False)
    assert not result.stdout
    assert "No such file" in result.stderr
    bare = write_tiny(tmp_path / "bare.gguf", metadata={"tokenizer.chat_template": None})
    assert "no chat template" in ntx("chat", "-m", bare, succeeds=False).stderr


def test_a_script_is_read_in_its_encoding_or_refused(model, tmp_path):
    def run(encoding):
        script = f"café\r\n/save {tmp_path}/{encoding}\r\n".encode(encoding)
        command = [*COMMAND, "chat", "-m", model, "--backend", "cpu"]
        return subprocess.run(command, input=script, capture_output=True, cwd=ROOT)

    assert run("utf-16").returncode == 0
    assert load_chat(tmp_path / "utf-16")[0]["content"] == "café"
    refused = run("cp1252")
    assert refused.returncode == 1
    assert b"line 1 has the byte 0xe9" in refused.stderr
    assert not refused.stdout
