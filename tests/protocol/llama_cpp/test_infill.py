"""Tests `suffix`, /infill and /completion, with the real llama-server as the oracle."""

import json
import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.llama_cpp import line_limits
from ntx_gds.protocol.llama_cpp.line_limits import LineLimitedText
from tests.support.chat_models import Model, write_family
from tests.support.llama_server import llama_server
from tests.support.scripted_server import ScriptedServer
from tests.support.server import JSON
from tests.support.tiny import CHATML

PRE, SUF, MID = MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
REP, SEP = PROJECT_MARKERS = ("<|repo_name|>", "<|file_sep|>")
CURSOR = {"input_prefix": "def add(a, b):\n", "prompt": "    ret", "input_suffix": "\nadd(1, 2)\n"}
SNIPPETS = [{"filename": "a.py", "text": "import b\n", "time": [1, 2]}, {"text": "café = 1\n"}]
# llama.vim sends these with each request. Before that, it caches its snippets with n_predict 0.
EDITOR_FIELDS = {
    "id_slot": 0,
    "n_predict": 64,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def coder_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("coder") / "coder.gguf"
    return write_family(path, CHATML, control=MARKERS + PROJECT_MARKERS)


@pytest.fixture(scope="module")
def coder(coder_path):
    return Model(coder_path, context=256)


def ask(model, url, **body):
    """Returns the whole response. It checks that the stream adds up to that."""
    builder = model.responder.accept(url, body)
    chunks = []
    with model.runtime.engine(InteractiveWorkload(2)) as engine:
        for generation in builder.generations:
            engine.add(generation)
        while engine.busy:
            engine.step()
            chunks += builder.chunks()
    assert builder.chunks() == []
    response = builder.whole_response()
    for result in response if isinstance(response, list) else [response]:
        *parts, last = [chunk for chunk in chunks if chunk["index"] == result["index"]]
        assert not any(part["stop"] for part in parts)
        assert "".join(part["content"] for part in parts) == result["content"]
        assert (last["stop"], last["content"], last["stop_type"]) == (True, "", result["stop_type"])
    return response


def infill_prompt(model, **body):
    """Returns the prompt as text, with each special token in «guillemets», and `truncated`."""
    builder = model.responder.accept("/infill", body)
    (generation,) = builder.generations
    generation.abort()
    return model.prompt(prompt=generation.token_ids), builder.whole_response()["truncated"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("markers", "adds_bos"), [(MARKERS + PROJECT_MARKERS, False), (MARKERS, True)]
)
def test_prompts_and_answers_are_those_of_llama_server(tmp_path, markers, adds_bos):
    metadata = {"tokenizer.ggml.add_bos_token": adds_bos}
    path = write_family(tmp_path / "coder.gguf", CHATML, control=markers, metadata=metadata)
    model = Model(path, context=4096)
    # Random weights would write bytes that are no UTF-8, which the two show differently.
    shared = {
        "logit_bias": {str(byte): -100 for byte in range(128, 256)},
        "temperature": 0,
        "n_predict": 6,
        "n_probs": 2,
        "return_tokens": True,
        "cache_prompt": False,
    }
    end_of_turn = {str(model.tokenizer.vocabulary.roles["eos"]): 100}
    requests = [
        ("/infill", CURSOR),
        ("/infill", CURSOR | {"input_extra": SNIPPETS}),
        ("/infill", {"input_prefix": f"a = '{SUF}'", "input_suffix": "<|im_end|>"}),
        ("/completion", {"prompt": f"{PRE}one"}),
        ("/completion", {"prompt": [7, "one", 8, "two"]}),
        ("/completion", {"prompt": "one", "logit_bias": end_of_turn}),
        ("/completion", {"prompt": "a", "logit_bias": {"98": 100}, "stop": ["bb"], "n_probs": 0}),
    ]
    same = ("prompt", "tokens", "content", "stop", "stop_type", "stopping_word", "truncated")
    same += ("tokens_evaluated", "tokens_predicted", "tokens_cached", "has_new_line")

    with llama_server(path, "-c", 4096, "-np", 1) as send:
        for url, body in requests:
            theirs = send(url, shared | body)
            ours = ask(model, url, **shared | body)
            assert {key: ours[key] for key in same} == {key: theirs[key] for key in same}
            assert ours.keys() >= theirs.keys()
            entries = [each.get("completion_probabilities", []) for each in (ours, theirs)]
            for our_entry, their_entry in zip(*entries, strict=True):
                assert our_entry.keys() == their_entry.keys()
                assert our_entry["logprob"] == pytest.approx(their_entry["logprob"], abs=0.02)


def test_a_suffix_frames_each_prompt(coder):
    for prompt in ("a<|im_end|>", coder.tokenizer.encode("a<|im_end|>", parse_special=False)):
        framed = coder.prompt(prompt=prompt, suffix=MID)
        assert framed == f"«{PRE}»a<|im_end|>«{SUF}»{MID}«{MID}»"
    assert coder.prompt(prompt="", suffix="b") == f"«{PRE}»«{SUF}»b«{MID}»"
    assert coder.prompt(prompt="a", suffix="") == "a"


def test_a_user_defined_marker_stays_text(tmp_path):
    roles = ("pre", "suf", "mid")
    metadata = {f"tokenizer.ggml.fim_{role}_token_id": 294 + n for n, role in enumerate(roles)}
    path = write_family(tmp_path / "own.gguf", CHATML, user_defined=MARKERS, metadata=metadata)
    model = Model(path)
    assert model.tokenizer.specials.user_defined == set(MARKERS)
    assert model.prompt(prompt=SUF, suffix=MID) == f"«{PRE}»{SUF}«{SUF}»{MID}«{MID}»"


@pytest.mark.parametrize("field", ["prompt", "suffix"])
@pytest.mark.parametrize("length", [253, 1_000_000])
def test_a_prompt_with_a_suffix_is_never_cut(coder, field, length):
    with pytest.raises(RequestError) as caught:
        coder.accept(**{"prompt": "A", "suffix": "A", field: "A" * length})
    assert caught.value.code == "context_length_exceeded"


def test_an_editor_loses_its_oldest_snippets_first_and_then_distant_text(coder):
    snippets = [{"filename": "F", "text": letter * 80} for letter in "ABC"]
    prompt, is_truncated = infill_prompt(coder, input_extra=snippets, n_predict=8, **CURSOR)
    assert is_truncated
    assert "A" not in prompt
    assert prompt.startswith(f"«{REP}»myproject\n«{SEP}»F\n{'B' * 80}«{SEP}»F\n{'C' * 80}«{SEP}»")

    long_texts = {"input_prefix": "A" * 10**6 + "BEFORE", "input_suffix": "AFTER" + "Z" * 10**6}
    prompt, is_truncated = infill_prompt(coder, input_extra=snippets, **long_texts)
    assert is_truncated
    assert f"ABEFORE«{SUF}»AFTERZ" in prompt
    assert "C" not in prompt
    assert prompt.count("A") > 2 * prompt.count("Z")


def test_any_infill_leaves_room_for_its_answer(coder):
    rng = random.Random(0)
    for _ in range(100):
        prefix, line, suffix, snippet = (rng.choice("AB") * rng.randrange(120) for _ in range(4))
        body = {"input_prefix": prefix, "prompt": line, "input_suffix": suffix, "n_predict": 20}
        body["input_extra"] = [{"text": snippet}]
        (generation,) = coder.responder.accept("/infill", body).generations
        assert generation.remaining_tokens == 20
        prompt, is_truncated = infill_prompt(coder, **body)
        is_whole = f"tmp\n{snippet}«" in prompt and f"»{prefix}{line}«{SUF}»{suffix}«" in prompt
        assert is_whole != is_truncated


def test_several_answers_make_a_list(coder):
    results = ask(coder, "/completion", prompt=["a", [5, 6]], n_cmpl=2, n_predict=2)
    assert [result["index"] for result in results] == [0, 1, 2, 3]
    assert [result["tokens_evaluated"] for result in results] == [1, 1, 2, 2]


@pytest.mark.parametrize("body", [{"json_schema": {"const": [1]}}, {"grammar": 'root ::= "[1]"'}])
def test_a_schema_or_a_grammar_constrains_the_answer(coder, body):
    result = ask(coder, "/completion", prompt="a", **body)
    assert (json.loads(result["content"]), result["stop_type"]) == ([1], "eos")


@pytest.mark.parametrize(
    ("url", "body", "param", "words"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix", "missing"),
        ("/infill", CURSOR | {"input_extra": [{}]}, "input_extra[0].text", "missing"),
        ("/infill", CURSOR | {"input_extra": SNIPPETS * 513}, "input_extra", "1024"),
        ("/infill", CURSOR | {"n_indent": -1}, "n_indent", "0"),
        ("/completion", {"prompt": ""}, "prompt", "empty"),
        ("/completion", {"prompt": 5}, "prompt", "must be a string"),
        ("/completion", {"prompt": [1, [2]]}, "prompt", "must be a string"),
        ("/completion", {"prompt": {"multimodal_data": ["x"]}}, "prompt", "only text"),
        ("/completion", {"prompt": ["a", 300]}, "prompt", "0 to 299"),
        ("/completion", {"prompt": [1, *"A" * 300]}, "prompt", "maximum context length"),
        ("/completion", {"prompt": ["a"] * 129}, "prompt", "128"),
        ("/completion", {"prompt": "a", "image_data": [{}]}, "image_data", "only text"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(coder, url, body, param, words):
    with pytest.raises(RequestError, match=words) as caught:
        coder.responder.accept(url, body)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_a_model_without_the_markers_is_refused(plain):
    with pytest.raises(RequestError, match="no fill-in-the-middle tokens"):
        plain.responder.accept("/infill", CURSOR)


def read_limited(pieces, stops=(), min_indent=0, max_seconds=0):
    """Decodes the pieces as tokens. Returns the text, and whether a limit ended it."""
    tokenizer = SimpleNamespace(piece=lambda index: pieces[index].encode())
    stream = LineLimitedText(tokenizer, stops, min_indent, max_seconds)
    text = ""
    for index in range(len(pieces)):
        text += stream.push(index)
        if stream.stop_string:
            break
    return text + stream.finish(), stream.reached_limit


def test_a_short_indent_ends_the_text_wherever_tokens_are_cut():
    rng = random.Random(0)
    for _ in range(500):
        pieces = ["".join(rng.choices("a  \t\n", k=rng.randrange(1, 4))) for _ in range(5)]
        first, *later = "".join(pieces).splitlines(keepends=True)
        expected = (first + "".join(later), False)
        for number, line in enumerate(later):
            indent = len(line) - len(line.lstrip(" \t"))
            if indent < min(2, len(line)):
                expected = (first + "".join(later[:number]) + line[:indent], True)
                break
        assert read_limited(pieces, stops=["a\n\t\t\t\t\t\t!"], min_indent=2) == expected


def test_a_late_answer_ends_at_its_next_line_break(monkeypatch):
    seconds = iter(range(100))
    monkeypatch.setattr(line_limits, "time", SimpleNamespace(monotonic=seconds.__next__))
    pieces = ["a", "\n", "b", "c", ";\n", "d"]
    assert read_limited(pieces, max_seconds=1.5) == ("a\nbc;\n", True)
    assert read_limited(pieces) == ("a\nbc;\nd", False)


@pytest.mark.slow
def test_an_editor_caches_its_snippets_and_gets_a_suggestion(coder_path, tmp_path):
    def post(**body):
        status, text = server.request("POST", "/infill", json.dumps(body), JSON)
        assert status == 200, text
        return text

    extra = {"input_extra": [{"filename": "a.py", "text": "A" * 200}]}
    with closing(ScriptedServer(tmp_path, coder_path, context=1024)) as server:
        warm_up = {"n_predict": 0, "samplers": [], "response_fields": [""]}
        assert post(input_prefix="", input_suffix="", prompt="", **extra, **warm_up) == "{}"

        server.say(*["urn (\n    a + b)\n  dedented"] * 2)
        result = json.loads(post(**CURSOR, **extra, **EDITOR_FIELDS))
        assert list(result) == EDITOR_FIELDS["response_fields"]
        assert result["content"] == "urn (\n    a + b)\n  "
        assert result["timings/prompt_n"] < 50

        events = post(**CURSOR, stream=True).split("\n\n")
        chunks = [json.loads(event[6:]) for event in events if event.startswith("data: ")]
        assert "".join(chunk["content"] for chunk in chunks).endswith("dedented")
        assert chunks[-1]["stop_type"] == "eos"
