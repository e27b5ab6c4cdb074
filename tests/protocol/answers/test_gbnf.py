"""These tests check that a GBNF grammar allows exactly the language that llama.cpp gives it."""

import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.protocol.errors import RequestError
from ntx_gds.sampling.gbnf import MAX_GRAMMAR_CHARS
from tests.support.chat_models import calls_of, tool
from tests.support.llama_server import llama_server

SUMS = r"""
# A rule may end in what the next one starts with.
root ::= sum "=" space number "\n"
sum ::= term ("+" space term)*
term ::= number | "(" sum ")" space
number ::= [0-9]+ space
space ::= [ \n]*
"""
CASES = [
    ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
    ('root ::= ("a" | "ab") "bc"', ["abc", "abbc"], ["ab"]),
    ('root ::= ("a" | "ab") ("bc" | root)', ["abc", "ababbc"], ["ab"]),
    ('root ::= start\nstart ::= "x"? value\nvalue ::= "y" |', ["xy", "y", ""], ["yx"]),
    (r'root ::= "\u00e9a" "\x41b" "\U0001F642" "\\u0041"', ["éaAb🙂\\u0041"], ["éaAb🙂A"]),
    (r'root ::= "\[a/\]\"" "\t"', ['[a/]"\t'], ["a"]),
    (r"root ::= [a&&b~~/\]\[^-]+ [^0-9\n]", ["&~/][^-x"], ["cx", "a5", "a\n"]),
    ("root ::= .{2,3}", ["a\n", "ééé"], ["a", "abcd"]),
    (SUMS, ["(1+2) = 3\n", "1=1 \n\n"], ["(1=1\n", "1=1"]),
]


def accepts(model, grammar, text):
    choice = model.says(text, prompt="a", grammar=grammar)
    return choice["text"] == text and choice["finish_reason"] == "stop"


@pytest.mark.parametrize(("grammar", "inside", "outside"), CASES, ids=range(len(CASES)))
def test_the_model_may_say_what_is_in_the_language_and_no_more(plain, grammar, inside, outside):
    assert [text for text in inside + outside if accepts(plain, grammar, text)] == inside


@pytest.mark.slow
def test_what_llama_server_samples_is_in_our_language(plain):
    # The biases make the random model end soon, and keep it from writing broken UTF-8.
    tokenizer = plain.tokenizer
    bias = [[token, 5] for token in tokenizer.stop_ids]
    bias += [[t, -50] for t in range(tokenizer.vocab_size) if not tokenizer.piece(t).isascii()]
    body = {"prompt": "a", "n_predict": 400, "logit_bias": bias, "temperature": 5, "min_p": 0}
    with llama_server(plain.runtime.model.file.path, "-c", 512) as send:
        for (grammar, _, _), seed in product(CASES, range(4)):
            answer = send("/completion", body | {"grammar": grammar, "seed": seed})
            assert answer["stop_type"] == "eos"
            assert accepts(plain, grammar, answer["content"]), (grammar, answer["content"])


def _sequence(pairs):
    return " ".join(pair[0] for pair in pairs), "".join(pair[1] for pair in pairs)


def _choice(pairs):
    return f"({' | '.join(pair[0] for pair in pairs)})", f"(?:{'|'.join(p[1] for p in pairs)})"


def _repeat(pair, count):
    return f"({pair[0]}){count}", f"(?:{pair[1]}){count}"


# Each of these is one expression, in GBNF and as a regular expression.
EXPRESSIONS = st.recursive(
    st.sampled_from([('"a"', "a"), ('"ab"', "ab"), ('"ba"', "ba"), ("[ab]", "[ab]"), ('""', "")]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map(_sequence),
        st.lists(inner, min_size=2, max_size=3).map(_choice),
        st.builds(_repeat, inner, st.sampled_from(["*", "+", "?", "{2}", "{1,2}", "{2,}"])),
    ),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(EXPRESSIONS, st.lists(st.text("ab", max_size=5), min_size=4, max_size=4), st.booleans())
def test_a_grammar_agrees_with_its_regular_expression(family, expression, texts, recursive):
    gbnf, pattern = expression
    grammar = f'root ::= {gbnf} | "!" root' if recursive else f"root ::= {gbnf}"
    for text in texts:
        assert accepts(family("plain"), grammar, text) == bool(re.fullmatch(pattern, text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("thinking", "<think>Hm.</think>\n\nyes"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
         "<|channel|>final<|message|>yes"),
    ],
)  # fmt: skip
def test_a_chat_model_reasons_freely_before_the_grammar(family, name, text):
    message = family(name).says(text, grammar='root ::= "yes" | "no"')["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "yes")


def test_beside_tools_the_answer_is_a_call_or_follows_the_grammar(family):
    fields = {"grammar": 'root ::= "yes"', "tools": [tool("ping")]}
    call = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    assert calls_of(family("hermes").says(call, **fields)) == [("ping", {})]
    assert family("hermes").says("yep", **fields)["message"]["content"] == "yes"


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start ::= "a"', "the rule root is not defined"),
        ("root ::= other", "the rule other is not defined"),
        ('root ::= "a', "end of input"),
        ('root ::= "a\\', "not valid GBNF"),
        ('root = "a"', "Expected ::="),
        (r'root ::= "\UFFFFFFFF"', "not valid GBNF"),
        (r'root ::= "\ud800"', "The grammar cannot be enforced"),
        ("root ::= [z-a]", "The grammar cannot be enforced"),
        ('root ::= "a"{3,2}', "The grammar cannot be enforced"),
        ("root ::= root", "The grammar cannot be enforced"),
        ("root ::= " + "(" * 5000, "too deeply"),
        ("#" * (MAX_GRAMMAR_CHARS + 1), "the limit is"),
    ],
    ids=range(12),
)
def test_a_bad_grammar_is_refused_with_its_cause(plain, grammar, cause):
    with pytest.raises(RequestError, match=cause) as raised:
        plain.accept(prompt="a", grammar=grammar)
    assert (raised.value.status, raised.value.param) == (400, "grammar")


@pytest.mark.parametrize("grammar", ["", 'root ::= "Hi"'])
def test_an_empty_schema_beside_a_grammar_field_asks_for_nothing(plain, grammar):
    assert plain.says("Hi", prompt="a", grammar=grammar, json_schema={})["text"] == "Hi"
    assert plain.says("Hi", prompt="a", json_schema={})["text"] != "Hi"


def test_a_grammar_and_a_schema_exclude_each_other(plain):
    with pytest.raises(RequestError, match="Remove one"):
        plain.accept(grammar='root ::= "a"', response_format={"type": "json_object"})
