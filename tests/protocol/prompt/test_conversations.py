"""These tests check that any conversation which an agent sends is written in full."""

import json
import random
from functools import cache

import pytest

from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import FAMILIES, Model, tool, write_family
from tests.support.tool_call_families import Family

_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}"
_TOOLS = "{% if tools %}{{ tools | length }} tools {% endif %}"
# Like Mistral's, it counts turns without those of calls, and checks the ids.
ALTERNATING = (
    _TOOLS + "{% set turns = namespace(n=0) %}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('late') if not loop.first }}"
    "{% elif m.role == 'tool' %}"
    "{{ raise_exception('id') if not m.tool_call_id or m.tool_call_id | length != 9 }}"
    "{% elif not m.tool_calls %}"
    "{{ raise_exception('order') if (m.role == 'user') == (turns.n is odd) }}"
    "{{ raise_exception('empty') if m.role == 'assistant' and not m.content }}"
    "{% set turns.n = turns.n + 1 %}{% endif %}"
    "[{{ m.role }}{{ ' ' ~ m.tool_call_id if m.role == 'tool' }}:{{ m.content }}"
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}"
    "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}]{% endfor %}"
)
# Like Qwen3.5's, it needs a question, and keeps only the reasoning that follows the last one.
FORGETTING = (
    _TOOLS + "{% set last = namespace(question=none) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{{ raise_exception('no question') if last.question is none }}{% for m in messages %}"
    "{{ raise_exception('late') if m.role == 'system' and not loop.first }}[{{ m.role }}:"
    "{% if m.reasoning_content and loop.index > last.question %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    + _CALLS
    + "]{% endfor %}"
)
# Like DeepSeek's, it gathers system messages at the start, and opens a turn only after the user.
GATHERING = (
    _TOOLS + "{{ messages | selectattr('role', 'eq', 'system') | join(' ', 'content') }}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}:{{ m.content }}"
    + _CALLS
    + "]{{ '(your turn)' if m.role != 'assistant' }}{% endfor %}"
)
# Like Gemma 2's, it has neither a system role nor tools.
USERS_ONLY = (
    "{% for m in messages %}"
    "{{ raise_exception('role') if m.role != loop.cycle('user', 'assistant') }}"
    "[{{ m.role }}:{{ m.content }}]{% endfor %}"
)
# Like Mistral Nemo's, it writes the system message only inside a last message of the user.
LAST_USER = (
    _TOOLS + "{% for m in messages if m.role != 'system' %}[{{ m.role }}:"
    "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' "
    "and messages[0].role == 'system' }}{{ m.content }}" + _CALLS + "]{% endfor %}"
)
_OWN = {
    "alternating": ALTERNATING,
    "forgetting": FORGETTING,
    "gathering": GATHERING,
    "users only": USERS_ONLY,
    "last user": LAST_USER,
}
MODELS = FAMILIES | {name: Family(template) for name, template in _OWN.items()}
WITH_CALLS = [name for name in MODELS if name not in ("plain", "users only")]
TOOLS = [tool("f"), tool("g")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversations")

    @cache
    def load(name):
        return Model(write_family(folder / f"{name}.gguf", *MODELS[name]), context=8192)

    return load


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*calls, **fields):
    """Takes each call as its id, its name and its arguments."""
    tool_calls = [
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    return said("assistant", None, tool_calls=tool_calls, **fields)


def result(call_id, content, **fields):
    return said("tool", content, tool_call_id=call_id, **fields)


ASK = said("user", "Q")
ROUND = [calling(("a", "f", "{}"), reasoning_content="R"), result("a", "T")]
TWO_CALLS = calling(("a", "f", '{"n": 1}'), ("b", "g", '{"n": 2}'))


def random_conversation(rng, roles):
    """Returns messages in any order of roles, and the texts in them."""
    messages = []
    texts = []
    for index in range(rng.randint(1, 7)):
        role = rng.choice(roles)
        text = rng.choice([f"#{index}#", f"#{index}#", ""])
        call_id = rng.choice(["a", "b", "", None, 7])
        if role == "call":
            messages.append(calling((call_id, "f", {"x": text}), ("b", "g", "")))
        else:
            messages.append(said(role, text, tool_call_id=call_id))
        texts.append(text)
    return messages, texts


@pytest.mark.parametrize("name", MODELS)
def test_any_order_of_roles_is_written_in_full(model, name):
    rng = random.Random(name)
    roles = ["system", "developer", "user", "assistant", "tool"]
    has_calls = name in WITH_CALLS
    for _ in range(40):
        messages, texts = random_conversation(rng, roles + ["call"] * has_calls)
        prompt = model(name).prompt(messages=messages, tools=TOOLS if has_calls else [])
        assert all(prompt.count(text) == 1 for text in texts if text), messages


@pytest.mark.parametrize("name", WITH_CALLS)
def test_ids_names_and_the_order_of_results_do_not_change_the_prompt(model, name):
    def prompt(*messages):
        return model(name).prompt(messages=[ASK, *messages], tools=TOOLS)

    expected = prompt(TWO_CALLS, result("a", "One"), result("b", "Two"))
    assert expected.index("One") < expected.index("Two")
    assert prompt(TWO_CALLS, result("b", "Two", name="x"), result("a", "One")) == expected
    first, second = ("toolu_1", "f", '{"n":1}'), (2, "g", {"n": 2})
    results = [result("toolu_1", "One"), result(2, "Two")]
    assert prompt(calling(first, second), *results) == expected
    assert prompt(calling(first), calling(second), *results) == expected
    by_name = [said("function", "Two", name="g"), said("function", "One", name="f")]
    assert prompt(TWO_CALLS, *by_name) == expected
    assert prompt(TWO_CALLS, result(None, "One"), result("?", "Two")) == expected
    no_result = result("a", "This call has no result.")
    assert prompt(TWO_CALLS, result("b", "Two")) == prompt(TWO_CALLS, no_result, result("b", "Two"))


def test_a_result_has_the_name_of_its_call(templated):
    model = templated(
        "{% for m in messages %}{{ m.name }};{{ m.content }}" + _CALLS + "{% endfor %}"
    )
    assert model.prompt(messages=[ASK, *ROUND]).endswith("f;T")


def test_a_template_that_counts_turns_gets_short_ones_in_between(model):
    messages = [said("assistant", "A"), ASK, ASK, *ROUND, ASK, said("assistant", ""), ASK]
    assert model("alternating").prompt(messages=messages) == (
        "[user:Go on.][assistant:A][user:Q\n\nQ]"
        "[assistant:[TOOL_CALLS]f[CALL_ID]call00001[ARGS]{}][tool call00001:T]"
        "[assistant:(No answer.)][user:Q][assistant:(No answer.)][user:Q]"
    )


def test_a_template_that_takes_any_order_gets_it_unchanged(model):
    roles = ["assistant", "assistant", "user", "user", "system", "tool", "assistant"]
    prompt = model("plain").prompt(messages=[said(role, "x") for role in roles])
    turns = "".join(f"«<|im_start|>»{role}\nx«<|im_end|>»\n" for role in roles)
    assert prompt == f"{turns}«<|im_start|>»assistant\n"


def test_a_new_turn_is_opened_after_an_answer(model):
    prompt = model("gathering").prompt(messages=[ASK, said("assistant", "A")])
    assert prompt.endswith("[assistant:A][user:Go on.](your turn)")


def test_the_system_message_joins_a_users_message_if_it_would_be_lost(model):
    messages = [said("system", "S"), ASK, said("assistant", "A"), said("user", "Q2")]
    assert model("users only").prompt(messages=messages) == "[user:S\n\nQ][assistant:A][user:Q2]"
    first = model("last user").prompt(messages=messages)
    assert first == "[user:Q][assistant:A][user:S\n\nQ2]"
    assert model("last user").prompt(messages=messages + ROUND).startswith(first)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_late_system_message_keeps_the_prefix(model, name):
    messages = [said("system", "S"), ASK]
    earlier = model(name).prompt(messages=messages, tools=TOOLS)
    for added in ([*ROUND], [*ROUND, said("developer", "Late")], [*ROUND]):
        messages += added
        prompt = model(name).prompt(messages=messages, tools=TOOLS)
        # These templates write a generation prompt that a past turn does not start with.
        assert prompt.startswith(earlier.rpartition("«<|im_end|>»")[0] or earlier)
        earlier = prompt
    assert "Late" in prompt


def test_a_late_system_message_is_labelled(model):
    late = said("system", "S")
    prompt = model("forgetting").prompt(messages=[ASK, *ROUND, late])
    assert "<think>R</think>" in prompt
    assert prompt.endswith("[tool:T\n\nSystem message:\nS]")
    prompt = model("gathering").prompt(messages=[ASK, *ROUND, late])
    assert prompt.endswith("[user:System message:\nS](your turn)")


def test_calls_are_refused_by_a_template_that_would_drop_them(model, templated):
    mentioning = templated("{# tool_calls #}{% for m in messages %}{{ m.content }}{% endfor %}")
    for dropping in (model("users only"), mentioning):
        with pytest.raises(RequestError, match="would drop"):
            dropping.accept(messages=[ASK, *ROUND])


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("Write </think> last.", "Write </think> last."),
        ("<think>Hm.</think>Write </think> last.", "Write </think> last."),
    ],
)
def test_an_answer_may_quote_the_reasoning_tags(model, content, shown):
    prompt = model("forgetting").prompt(messages=[ASK, said("assistant", content), ASK])
    assert prompt == f"[user:Q][assistant:{shown}][user:Q]"


def test_an_answer_may_quote_harmonys_markers(model):
    quote = "<think>a</think> <|channel|>final<|message|>"
    messages = [ASK, said("assistant", quote, reasoning_content="R"), ASK]
    assert f"«<|message|>»{quote}«<|end|>»" in model("harmony").prompt(messages=messages)


def test_reasoning_reaches_the_field_that_the_template_reads(templated):
    model = templated(
        "{% for m in messages if m.role == 'assistant' %}"
        "{{ raise_exception('field') if m.reasoning_content is undefined }}[{{ m.thinking }}]"
        "{% endfor %}{{ messages[-1].content }}"
    )
    answers = [said("assistant", "A", reasoning="R"), ASK, said("assistant", "A")]
    assert "[R][]" in model.prompt(messages=[ASK, *answers, ASK])


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("", {}),
        ("null", {}),
        ("{", {}),
        ('{"a": "x\ny"}', {"a": "x\ny"}),
        ('{"a": 1, "b": "x\nand', {"a": 1, "b": "x\nand"}),
        ('{"a": [1, {"b": "x\\', {"a": [1, {"b": "x"}]}),
        ('{"a": 1, "b', {"a": 1}),
        ('{"a": 1}}', {"a": 1}),
        ('{"a": NaN, "b": [-1e999]}', {"a": "NaN", "b": ["-Infinity"]}),
        ('{"a": "\\ud800"}', {"a": "\ufffd"}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ("[1]", {"arguments": [1]}),
        ([1], {"arguments": [1]}),
        ("{'a': 1}", {"arguments": "{'a': 1}"}),
        ("ls -l", {"arguments": "ls -l"}),
        pytest.param("9" * 400, {"arguments": "9" * 400}, id="huge"),
        pytest.param("[" * 150 + "]" * 150, {"arguments": "[" * 150 + "]" * 150}, id="deep"),
        pytest.param("[" * 3000, {"arguments": "[" * 3000}, id="deeper"),
    ],
)
def test_what_can_be_kept_of_past_arguments_is_kept(model, text, arguments):
    prompt = model("alternating").prompt(messages=[ASK, calling(("a", "f", text))])
    assert f"[ARGS]{json.dumps(arguments, ensure_ascii=False)}]" in prompt


def test_arguments_may_be_cut_anywhere(model):
    text = json.dumps({"path": "kept", "edits": [{"old": 'a"\n😀', "line": -1.5e3}, None, True]})
    for end in range(len(text)):
        prompt = model("qwen").prompt(messages=[ASK, calling(("a", "f", text[:end]))])
        assert ("kept" in prompt) == ("kept" in text[:end])
