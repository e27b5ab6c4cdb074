"""`generate`, `chat` and `LLM` with models that reason in channels, or whose prompts open the reasoning."""

import json

import pytest

from ntx_gds import LLM, NtxError, SamplingParams
from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.template import load_chat_template
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.chat_models import user, write_family
from tests.support.program import ntx
from tests.support.scripted import write_scripted
from tests.support.tool_call_families import NEWER

GREEDY = ("-t", 0, "--repeat-penalty", 2)
READABLE = "<think>\nHm.\n</think>\n\nYes."
SCRIPTS = {
    "harmony": [
        *("<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", " assistant"),
        *("<|channel|>", "final", "<|message|>", "Yes.", "<|return|>", "<|call|>"),
    ],
    "qwen": ["Hm.\n", "</think>", "\n\nYes."],
}


@pytest.fixture(scope="module", params=SCRIPTS)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("reasoner") / "m.gguf"
    return write_scripted(path, SCRIPTS[request.param], template=NEWER[request.param][0])


def test_generate_shows_the_reasoning_between_tags(model):
    assert ntx("generate", "-m", model, *GREEDY, "-p", "Hi").stdout == READABLE + "\n"


def test_chat_keeps_the_reasoning_apart(model, tmp_path):
    script = f"Hi\n/save {tmp_path}/chat"
    result = ntx("chat", "-m", model, *GREEDY, "--reasoning-effort", "high", stdin=script)
    assert result.stdout == "Yes.\n" and "Hm.\n" in result.stderr
    answer = json.loads((tmp_path / "chat").read_text())["messages"][1]
    assert answer == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


def test_the_python_api(model):
    params = SamplingParams(temperature=0, repeat_penalty=2)
    with LLM(model, backend="cpu") as llm:
        assert llm.chat(user(), params).text == "".join(llm.stream(user(), params)) == READABLE
        assert llm.chat(user(), SamplingParams(json_schema={"const": 7})).text == "7"
        with pytest.raises(NtxError, match="needs the chat template"):
            llm.generate("Hi", SamplingParams(reasoning_effort="low"))


def test_an_effort_that_cannot_be_had_is_refused(tmp_path):
    model = write_family(tmp_path / "m.gguf", *NEWER["harmony"])
    for flags, remedy in ((["none"], "low, medium or high"), (["low", "--raw"], "Drop one")):
        assert (
            remedy
            in ntx(
                "generate", "-m", model, "-p", "Hi", "--reasoning-effort", *flags, succeeds=False
            ).stderr
        )


def replies_of(folder, name):
    file = open_gguf(write_family(folder / "m.gguf", *NEWER[name]))
    return ChatFormat(load_chat_template(file, tokenizer := load_tokenizer(file)), tokenizer)


@pytest.mark.parametrize("name", ["qwen", "glm-4.7", "deepseek-v3.1"])
def test_a_schema_leads_past_the_reasoning_as_no_effort_does(tmp_path, name):
    replies = replies_of(tmp_path, name)
    on, off = map(replies.effort_variables, ("high", "none"))
    opened, closed, led = (
        b"".join(
            map(
                replies.tokenizer.piece,
                replies.text_prompt(user(), variables, direct=direct).tokens,
            )
        )
        for variables, direct in ((on, False), (off, False), (on, True))
    )
    assert opened.rstrip().endswith(b"<think>") and closed.rstrip().endswith(b"</think>")
    assert led.replace(b"<think></think>", b"</think>") == closed


def test_a_readable_answer_may_be_given_back_to_harmony(tmp_path):
    replies = replies_of(tmp_path, "harmony")
    histories = (
        [*user(), {"role": "assistant", "content": text}, *user()] for text in (READABLE, "Yes.")
    )
    first, second = (
        replies.text_prompt(messages, {}, direct=True).tokens for messages in histories
    )
    assert (
        first == second
        and first[-7:] == replies.tokenizer.encode("<|channel|>final<|message|>")[-7:]
    )


def test_a_question_that_ends_with_a_tag_opens_no_reasoning(tmp_path):
    replies = replies_of(tmp_path, "kimi")
    assert replies.splitter(replies.tokenizer.encode("<think><|im_start|>")).push("Yes") == (
        "",
        "Yes",
    )
    assert replies.splitter(replies.tokenizer.encode("<|im_start|><think>")).push("Hm") == (
        "Hm",
        "",
    )
