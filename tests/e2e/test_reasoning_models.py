"""Runs `generate`, `chat` and `LLM` with reasoning models.

Some reason in Harmony's channels, or in tags of their own. With others, the prompt itself opens
the `<think>` block.
"""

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

pytestmark = pytest.mark.slow

GREEDY_FLAGS = ("-t", 0, "--repeat-penalty", 2)
TAGGED_ANSWER = "<think>\nHm.\n</think>\n\nYes."
HARMONY_ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>"]
HARMONY_FINAL = ["<|start|>", " assistant", "<|channel|>", "final", "<|message|>", "Yes."]
SCRIPTS = {
    "harmony": [*HARMONY_ANALYSIS, *HARMONY_FINAL, "<|return|>", "<|call|>"],
    "qwen": ["Hm.\n", "</think>", "\n\nYes."],
    "gemma-4": ["<|channel>", "thought\n", "Hm.\n", "<channel|>", "Yes."],
    "ministral": ["[THINK]", "Hm.", "[/THINK]", "Yes."],
}


@pytest.fixture(scope="module", params=SCRIPTS)
def model(request, tmp_path_factory):
    """Returns a model that reasons "Hm." and answers "Yes.", in its family's format."""
    path = tmp_path_factory.mktemp("reasoner") / f"{request.param}.gguf"
    return write_scripted(path, SCRIPTS[request.param], template=NEWER[request.param][0])


def load_chat_format(folder, family):
    file = open_gguf(write_family(folder / "m.gguf", *NEWER[family]))
    tokenizer = load_tokenizer(file)
    return ChatFormat(load_chat_template(file, tokenizer), tokenizer)


def test_generate_shows_the_reasoning_between_tags(model):
    result = ntx("generate", "-m", model, *GREEDY_FLAGS, "-p", "Hi")
    assert result.stdout == TAGGED_ANSWER + "\n"


def test_chat_keeps_the_reasoning_apart(model, tmp_path):
    saved = tmp_path / "chat"
    typed = f"Hi\n/save {saved}"
    effort = [] if model.stem == "ministral" else ["--reasoning-effort", "high"]
    result = ntx("chat", "-m", model, *GREEDY_FLAGS, *effort, stdin=typed)
    assert result.stdout == "Yes.\n"
    assert "Hm.\n" in result.stderr
    answer = json.loads(saved.read_text())["messages"][1]
    assert answer == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


def test_the_python_api_shows_the_reasoning_between_tags(model):
    greedy = SamplingParams(temperature=0, repeat_penalty=2)
    with LLM(model, backend="cpu") as llm:
        assert llm.chat(user(), greedy).text == TAGGED_ANSWER
        assert "".join(llm.stream(user(), greedy)) == TAGGED_ANSWER
        assert llm.chat(user(), SamplingParams(json_schema={"const": 7})).text == "7"
        with pytest.raises(NtxError, match="needs the chat template"):
            llm.generate("Hi", SamplingParams(reasoning_effort="low"))


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--reasoning-effort", "none"], "low, medium or high"),
        (["--reasoning-effort", "low", "--raw"], "Drop one"),
    ],
)
def test_an_unavailable_reasoning_effort_is_refused(tmp_path, flags, remedy):
    model = write_family(tmp_path / "m.gguf", *NEWER["harmony"])
    result = ntx("generate", "-m", model, "-p", "Hi", *flags, succeeds=False)
    assert remedy in result.stderr


@pytest.mark.parametrize("family", ["qwen", "glm-4.7", "deepseek-v3.1"])
def test_a_schema_skips_the_reasoning_as_effort_none_does(tmp_path, family):
    chat_format = load_chat_format(tmp_path, family)

    def render(effort, direct):
        variables = chat_format.efforts.variables(effort)
        prompt = chat_format.text_prompt(user(), variables, direct=direct)
        return b"".join(chat_format.tokenizer.piece(token) for token in prompt.tokens)

    with_reasoning = render("high", direct=False)
    without_reasoning = render("none", direct=False)
    with_schema = render("high", direct=True)
    assert with_reasoning.rstrip().endswith(b"<think>")
    assert without_reasoning.rstrip().endswith(b"</think>")
    assert with_schema.replace(b"<think></think>", b"</think>") == without_reasoning


def test_a_tagged_answer_may_be_given_back_to_harmony(tmp_path):
    chat_format = load_chat_format(tmp_path, "harmony")

    def prompt_after(answer):
        messages = [*user(), {"role": "assistant", "content": answer}, *user()]
        return chat_format.text_prompt(messages, {}, direct=True).tokens

    tokens = prompt_after(TAGGED_ANSWER)
    assert tokens == prompt_after("Yes.")
    final_channel = chat_format.tokenizer.encode("<|channel|>final<|message|>")
    assert tokens[-7:] == final_channel[-7:]


def test_a_question_that_ends_with_a_tag_opens_no_reasoning(tmp_path):
    chat_format = load_chat_format(tmp_path, "kimi")

    def reasoning_and_content(prompt, output):
        splitter = chat_format.splitter(chat_format.tokenizer.encode(prompt))
        return splitter.push(output)

    assert reasoning_and_content("<think><|im_start|>", "Yes") == ("", "Yes")
    assert reasoning_and_content("<|im_start|><think>", "Hm") == ("Hm", "")
