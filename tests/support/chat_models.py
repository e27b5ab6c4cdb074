"""Tiny models with the tokens and templates of each family, and ways to answer for them without weights."""

import json

import numpy as np
from gguf import TokenType
from openai.types import Completion, CompletionChoice
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.config import Settings
from ntx_gds.protocol.openai.responder import CHAT_URL, COMPLETIONS_URL, Responder
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from tests.support.tiny import CHATML, SPECIALS, VOCAB, write_tiny
from tests.support.tool_call_families import NEWER
from tools.synthetic.vocab import byte_level_vocab

TOOLS_TURN = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
HERMES = TOOLS_TURN + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
THINKING = (
    HERMES + "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>\n{% endif %}"
)
LLAMA = TOOLS_TURN + (
    "{% for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
    "{{ m.tool_calls[0].function | tojson }}{% endif %}<|im_end|>{% endfor %}<|start_header_id|>assistant\n"
)
GRANITE = TOOLS_TURN + (
    "{% if tools %}Use <|tool_call|>.{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role + ':' + m.content }}<|im_end|>{% endfor %}<|start_of_role|>"
)
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
FAMILIES = {  # a template, its control tokens and its user-defined ones
    "plain": (CHATML, (), ()),
    "hermes": (HERMES, (), _TAGS),
    "thinking": (THINKING, (), _TAGS),
    "spelled": (THINKING, (), ()),
    "hidden": (THINKING, _TAGS, ()),
    "llama": (LLAMA, ("<|python_tag|>", "<|start_header_id|>"), ()),
    "granite": (GRANITE, ("<|tool_call|>", "<|start_of_role|>"), ()),
    **NEWER,
}


def write_family(path, template, control=(), user_defined=(), metadata=None):
    specials = [*user_defined, *control, *SPECIALS]
    keys = byte_level_vocab(VOCAB, specials, "smollm", bos=SPECIALS[0], eos=SPECIALS[2])
    for text in user_defined:
        keys["tokenizer.ggml.token_type"][keys["tokenizer.ggml.tokens"].index(text)] = (
            TokenType.USER_DEFINED.value
        )
    keys |= {"tokenizer.chat_template": template} | (metadata or {})
    return write_tiny(path, layers=2, n_embd=64, heads=2, kv_heads=1, n_ff=64, metadata=keys)


def user(content="Hi"):
    return [{"role": "user", "content": content}]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, **more, "parameters": parameters}}


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class Model:
    def __init__(self, path, context=2048, **settings):
        self.runtime = Runtime(
            Settings(model=str(path), context=context, backend="cpu", **settings), Reporter()
        )
        self.responder, self.tokenizer = Responder(self.runtime), self.runtime.tokenizer

    def accept(self, **body):
        if "prompt" in body:
            return self.responder.accept(COMPLETIONS_URL, body)
        return self.responder.accept(CHAT_URL, {"messages": user()} | body)

    def prompt(self, **body):
        """As text, with each special token in guillemets."""
        vocabulary = self.tokenizer.vocabulary
        marked = {token: f"«{text}»".encode() for text, token in vocabulary.special_ids.items()}
        tokens = self.accept(**body).generations[0].token_ids
        return b"".join(
            marked.get(token) or self.tokenizer.piece(token) for token in tokens
        ).decode()

    def says(self, text, **body):
        """The choice when the model's favourite tokens spell this text, and then end the turn."""
        script = [*self.tokenizer.encode(text, add_bos=False), self.tokenizer.eos_id]

        def favourite(place):
            return 30.0 * (
                np.arange(self.tokenizer.vocab_size) == script[min(place, len(script) - 1)]
            )

        return self._answer(
            self.accept(temperature=0, **{"max_tokens": len(script)} | body), favourite
        )

    def babbles(self, seed, **body):
        """The choice from random logits, which lean towards markers, punctuation and ending."""
        rng, lean = np.random.default_rng(seed), np.zeros(self.tokenizer.vocab_size)
        lean[
            [
                *self.tokenizer.encode('"{}[],>', add_bos=False),
                *self.tokenizer.vocabulary.special_ids.values(),
            ]
        ] = 4
        exchange = self.accept(temperature=0, max_tokens=600, **body)
        return self._answer(exchange, lambda place: rng.gumbel(size=len(lean)) + lean)

    def _answer(self, exchange, logits_at):
        def step():
            for generation in exchange.generations:
                logits = logits_at(len(generation.output_ids)).astype(np.float32)
                generation.sample(
                    TopLogits(np.arange(len(logits)), logits, float(np.logaddexp.reduce(logits)))
                )

        return finish(exchange, step)["choices"][0]


def finish(exchange, step):
    """The response, checked against the openai package's types, and against the sum of the chunks."""
    chunks = exchange.chunks()
    while not exchange.ended:
        step()
        chunks += exchange.chunks()
    assert exchange.chunks() == []
    chunks, response = json.loads(
        json.dumps([chunks, exchange.response()], allow_nan=False, ensure_ascii=False).encode()
    )
    assert {chunk["id"] for chunk in chunks} == {response["id"]}
    (_check_chat if response["object"] == "chat.completion" else _check_completion)(
        chunks, response
    )
    return response | {"chunks": chunks}


def _check_chat(chunks, response):
    ChatCompletion.model_validate(response, strict=True)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    for choice in response["choices"]:
        parts, message = _parts(chunks, choice), choice["message"]
        assert parts[0]["delta"]["role"] == "assistant"
        for key in ("content", "reasoning_content"):
            assert "".join(part["delta"].get(key, "") for part in parts) == (message.get(key) or "")
        assert _summed_calls(parts) == message.get("tool_calls", [])


def _summed_calls(parts):
    calls = {}
    for delta in (delta for part in parts for delta in part["delta"].get("tool_calls", [])):
        if delta["index"] in calls:
            calls[delta["index"]]["function"]["arguments"] += delta["function"]["arguments"]
        else:
            calls[delta["index"]] = {
                "id": delta["id"],
                "type": delta["type"],
                "function": dict(delta["function"]),
            }
    return [calls[index] for index in range(len(calls))]


def _check_completion(chunks, response):
    Completion.model_validate(response, strict=True)
    for chunk in chunks:
        Completion.model_validate(chunk | {"choices": []}, strict=True)
    for choice in response["choices"]:
        parts = _parts(chunks, choice)
        for part in parts:  # the package's type lacks the null that its streams carry
            CompletionChoice.model_validate(part | {"finish_reason": "stop"}, strict=True)
        assert "".join(part["text"] for part in parts) == choice["text"]


def _parts(chunks, choice):
    parts = [
        part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]
    ]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
        choice["finish_reason"]
    ]
    for key, whole in (choice["logprobs"] or {}).items():
        assert [
            item for part in parts if part["logprobs"] for item in part["logprobs"][key]
        ] == whole
    return parts


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def parsed_by(parser, pieces):
    content, calls = "", []
    for text, deltas in [*map(parser.push, pieces), parser.finish()]:
        content += text
        for delta in deltas:
            if delta.name:
                calls.append([delta.name, ""])
            calls[-1][1] += delta.arguments
    return content, calls
