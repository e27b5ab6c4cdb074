r"""This module writes the grammar that constrains an answer, in llguidance's Lark syntax.

An answer needs one if the request has a JSON schema or GBNF, or limits its tool calls. The grammar
lets the model reason freely, and then allows tool calls, a constrained value or free text, as the
request asks. For a Hermes model that must call the tool `ping`, it accepts

    <think>Hm.</think>
    <tool_call>
    {"name": "ping", "arguments": {}}
    </tool_call>

through these rules, which are shortened here:

    start: (thought GAP?)? answer
    thought[lazy]: GAP? "<think>" ANY_TEXT "</think>"
    answer: calls
    calls: "<tool_call>" listed
    listed: "\n" "{" begun
    begun: call ("\n</tool_call>\n<tool_call>\n{" call)* "\n</tool_call>"
    call: call_0
    call_0: "\"name\": \"ping" "\", \"arguments\": " %json {...} "}"

`listed` is what follows the marker, and `begun` is what follows the start of the first call. They
are rules of their own because free text can lead into either (see `_free_text_rules`).

In Lark, a `[lazy]` rule ends at its first match, `%json` embeds a JSON schema, `<[7]>` is the token
with id 7, and `&` and `~` intersect and negate regular expressions.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ntx_gds.chat.harmony import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from ntx_gds.chat.reasoning import THINK_TAGS, ReasoningTags
from ntx_gds.errors import NtxError
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import AnswerOptions, Function
from ntx_gds.protocol.tools.argument_rules import ArgumentRules
from ntx_gds.protocol.tools.parameter_grammar import is_token_literal, make_argument_rules
from ntx_gds.protocol.tools.tool_choice import ToolConfig
from ntx_gds.sampling.gbnf import gbnf_rules
from ntx_gds.sampling.grammar import (
    GrammarCompiler,
    GrammarMatcher,
    json_rule,
    lark_text,
    read_schema,
)
from ntx_gds.sampling.schemas.wrappers import arguments_of

# This says what the prompt has left the model to write before the answer proper:
#   none      The answer starts at once.
#   possible  The model may open a reasoning block.
#   open      The prompt has opened the block, and the model must close it.
#   closed    The prompt ends with the closing tag, so whitespace may follow.
#   harmony   The model may write one message to Harmony's analysis channel.
ReasoningMode = Literal["none", "possible", "open", "closed", "harmony"]

_Rules = dict[str, str]  # This maps each rule's name to its body.

_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/[ \n]{1,4}/"
_UNMARKED_CALL_START = r"\s*\[?\s*\{"

_FENCE = r" *```[^\n]*\n"
_OTHER_LINE = r" *(`{1,2}([^`\n][^\n]*)?|[^ `\n][^\n]*)?"
_OPEN_BLOCK = rf"{_FENCE}({_OTHER_LINE}\n)*"
# This is Markdown that ends inside a fenced block, or with a backtick that opens a span.
_ENDS_IN_CODE = (
    rf"({_OTHER_LINE}\n|{_OPEN_BLOCK}{_FENCE})*{_OPEN_BLOCK}{_OTHER_LINE}|((?s:.*)[ \n(])?`"
)


class AnswerGrammars:
    """Compiles the grammars of answers for one tokenizer. Threads may share one."""

    def __init__(self, grammars: GrammarCompiler, tags: ReasoningTags = THINK_TAGS) -> None:
        self._grammars = grammars
        self._tags = tags

    def compile(
        self, reasoning: ReasoningMode, options: AnswerOptions, tools: ToolConfig | None
    ) -> GrammarMatcher | None:
        """Blocks while it compiles a request's grammar. Returns None if the answer needs none.

        Each generation needs a matcher of its own, which the result's `fresh` gives.
        """
        constrains_tools = tools is not None and tools.constrained
        if not options.constrains_answer and not constrains_tools:
            return None
        with _blaming_answer(options):
            value = _value_rules(options)
        for function in tools.functions if tools else []:
            if function.strict and function.parameters:
                with _blaming_tool(function):
                    read_schema(function.parameters)  # This refuses what is no schema.

        try:
            if reasoning == "harmony":
                rules = _harmony_rules(self._grammars, value, tools)
            else:
                rules = _answer_rules(self._grammars, self._tags, reasoning, value, tools)
            must_call = tools is not None and tools.required
            allows_free_text = not value and not must_call
            return self._grammars.lark(lark_text(rules), allows_free_text=allows_free_text)
        except RequestError:
            raise
        except NtxError as error:
            self._check_each_part(options, value, tools)
            raise RequestError(str(error), param="tools") from None

    def _check_each_part(
        self, options: AnswerOptions, value: _Rules, tools: ToolConfig | None
    ) -> None:
        """Compiles each schema or grammar alone, so that the error can name the one at fault."""
        if value:
            with _blaming_answer(options):
                self._grammars.check_lark(lark_text({"start": "value"} | value))
        for function in tools.functions if tools else []:
            with _blaming_tool(function):
                self._grammars.check_lark(f"start: {_json_arguments(function)}")


def _value_rules(options: AnswerOptions) -> _Rules:
    """Returns the rule `value` and those below it, or no rules if the answer may be any text."""
    if options.grammar is not None:
        if options.json_schema is not None:
            raise NtxError("The request also has a JSON schema. Remove one of the two.")
        return gbnf_rules(options.grammar)
    if options.json_schema is not None:
        return {"value": json_rule(read_schema(options.json_schema))}
    return {}


@contextmanager
def _blaming_answer(options: AnswerOptions) -> Iterator[None]:
    param = "response_format" if options.grammar is None else "grammar"
    try:
        yield
    except NtxError as error:
        raise RequestError(f"In {param}: {error}", param=param) from None


@contextmanager
def _blaming_tool(function: Function) -> Iterator[None]:
    try:
        yield
    except NtxError as error:
        raise RequestError(f"In the tool {function.name}: {error}", param="tools") from None


def _answer_rules(
    grammars: GrammarCompiler,
    tags: ReasoningTags,
    reasoning: ReasoningMode,
    value: _Rules,
    tools: ToolConfig | None,
) -> _Rules:
    """Returns the whole grammar for any model that does not use Harmony."""
    rules: _Rules = {}
    alternatives = []
    if tools:
        rules |= _tool_call_rules(grammars, tools)
        alternatives.append("calls")

    must_call = tools is not None and tools.required
    if not must_call:
        if value:
            rules |= value
            alternatives.append("value")
        elif tools:
            rules |= _free_text_rules(grammars, tags, tools)
            alternatives.append("text")
    rules["answer"] = " | ".join(alternatives)
    rules = _start_rules(tags, reasoning, allows_free_text="text" in alternatives) | rules
    if tools and "text" in alternatives and reasoning in ("open", "possible"):
        opening = f"{_GAP}? {json.dumps(tags.opening)}" if reasoning == "possible" else ""
        last_tag = tools.format.after_calls.strip() or "}"
        # A model may end its turn with a call in reasoning that it never closes.
        rules["UNCLOSED"] = f"{opening} {_ANY_TEXT} {json.dumps(last_tag)} {_GAP}?"
        rules["start"] += " | UNCLOSED"
    return rules


def _start_rules(
    tags: ReasoningTags, reasoning: ReasoningMode, *, allows_free_text: bool
) -> _Rules:
    """Returns the rules that lead through any reasoning to `answer`."""
    gap = "" if allows_free_text else f"{_GAP}?"  # Free text takes the whitespace itself.
    opening = json.dumps(tags.opening)
    closing = json.dumps(tags.closing)
    if reasoning == "open":
        return {
            "start": f"thought {gap} answer",
            "thought[lazy]": f"{_ANY_TEXT} {closing}",
        }
    if reasoning == "possible":
        return {
            "start": f"(thought {gap})? answer",
            "thought[lazy]": f"{_GAP}? {opening} {_ANY_TEXT} {closing}",
        }
    if reasoning == "closed":
        return {"start": f"{gap} answer"}
    return {"start": "answer"}


def _tool_call_rules(grammars: GrammarCompiler, tools: ToolConfig) -> _Rules:
    """Returns `calls` and the rules below it, which follow the layout of a `ToolCallFormat`."""
    tool_format = tools.format
    literal = grammars.literal
    argument_rules = make_argument_rules(grammars, tool_format)
    id_after_name = '":" /[0-9]{1,4}/' if tool_format.numbered else ""
    call_end = literal(tool_format.call_end)
    if tool_format.before_id and tool_format.is_json:
        call_end = f'({literal(tool_format.before_id)} /"[A-Za-z0-9]{{1,32}}"/)? {call_end}'
    elif tool_format.before_id:
        id_after_name = f"({literal(tool_format.before_id)} /[A-Za-z0-9]{{1,32}}/)?"

    function_rules: _Rules = {}
    for index, function in enumerate(tools.functions):
        name = literal(tool_format.before_name + function.name)
        header = f"{name} {id_after_name} {literal(tool_format.after_name)}"
        arguments = _arguments(function, argument_rules)
        function_rules[f"call_{index}"] = f"{header} {arguments} {call_end}"

    marker = literal(tool_format.markers[0])
    if tools.marker_optional and not tool_format.before_calls:
        marker = f"({marker})?"
    call_start = literal(tool_format.call_start)
    more_calls = ""
    if tools.parallel and tool_format.between_calls is not None:
        # As one literal, since the lexer cannot take back a start that `after_calls` shares.
        more_calls = f"({literal(tool_format.between_calls + tool_format.call_start)} call)*"

    rules = {
        "calls": f"{marker} listed",
        "listed": f"{literal(tool_format.before_calls)} {call_start} begun",
        "begun": f"call {more_calls} {literal(tool_format.after_calls)}",
        "call": " | ".join(function_rules),
    }
    return rules | function_rules | argument_rules.rules


def _json_arguments(function: Function) -> str:
    """Embeds the arguments' schema as a grammar of its own, so that it is the root for `$ref`."""
    return json_rule(arguments_of(function.parameters), lenient=not function.strict)


def _arguments(function: Function, argument_rules: ArgumentRules) -> str:
    schema = arguments_of(function.parameters)
    with _blaming_tool(function):
        return argument_rules.add_function(schema, lenient=not function.strict)


def _free_text_rules(grammars: GrammarCompiler, tags: ReasoningTags, tools: ToolConfig) -> _Rules:
    """Returns the rules of `text`, which is free up to a marker. Valid calls must follow a marker.

    The text must not start like reasoning or like an unmarked call, which have their own rules.
    A marker in code is only an example, unless it is a control token, which is no text.
    """
    markers = tools.format.markers
    alternatives = ["TEXT?", "up_to_marker listed"]
    before_marker = f"(TEXT & ~/{_ENDS_IN_CODE}/)"
    for marker in markers:
        marker_literal = grammars.literal(marker)
        if is_token_literal(marker_literal):
            alternatives.append(f"TEXT {marker_literal} listed")
            before_marker = "TEXT"

    forbidden_starts = rf"\s*{re.escape(tags.opening)}"
    if tools.marker_optional:
        forbidden_starts += f"|{_UNMARKED_CALL_START}"
        alternatives.append("bare_start begun")

    spelled_markers = " | ".join(json.dumps(marker) for marker in markers)
    return {
        "text": " | ".join(alternatives),
        "bare_start[lazy]": f"/{_UNMARKED_CALL_START}/",
        "up_to_marker[lazy]": f"{before_marker} ({spelled_markers})",
        "TEXT": f"{_ANY_TEXT} & ~/({forbidden_starts})(?s:.*)/",
    }


def _harmony_rules(grammars: GrammarCompiler, value: _Rules, tools: ToolConfig | None) -> _Rules:
    """Returns the whole grammar for Harmony, in which a tool call is a message of its own:

        <|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}

    The model may reason only once. Otherwise, one that wants a forbidden answer would never stop.
    """
    literal = grammars.literal
    channel = literal(CHANNEL)
    message = literal(MESSAGE)
    next_message = literal(f"{END}{START}assistant")
    rules = {
        "start": f'({channel} "analysis" {message} {_ANY_TEXT} {next_message})? answer',
        # This ends the header of a JSON message, which may state its content type.
        "typed": f'(" "? {literal(CONSTRAIN)} "json" | " " "json")? {message}',
    }

    functions = tools.functions if tools else []
    argument_rules = ArgumentRules()
    call_channel = f'{channel} ("commentary" | "analysis")'  # gpt-oss also calls as it reasons.
    function_rules: _Rules = {}
    for index, function in enumerate(functions):
        recipient = literal(f" to={FUNCTIONS}{function.name}")
        header = f"({call_channel} {recipient} | {recipient} {call_channel})"
        function_rules[f"call_{index}"] = f"{header} typed {_arguments(function, argument_rules)}"

    alternatives = []
    if function_rules:
        rules |= function_rules | argument_rules.rules
        rules["call"] = " | ".join(function_rules)
        alternatives.append("call")

    must_call = tools is not None and tools.required
    if not must_call:
        if value:
            rules |= value
            alternatives.append(f'{channel} "final" typed value')
        elif tools:
            alternatives.append(f'{channel} "final" {message} {_ANY_TEXT}')
            alternatives.append(f'{channel} "commentary" {message} {_ANY_TEXT} {next_message} call')
    rules["answer"] = " | ".join(alternatives)
    return rules
