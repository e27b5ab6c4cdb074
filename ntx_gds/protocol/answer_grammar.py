"""The grammar of a chat answer, in llguidance's Lark: perhaps reasoning, then JSON, tool calls or text."""

import json
from collections.abc import Callable
from typing import Any, Literal

from ntx_gds.chat.harmony import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from ntx_gds.chat.reasoning import CLOSE, OPEN
from ntx_gds.errors import NtxError
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.request import Function
from ntx_gds.protocol.tools.parameter_grammar import ParameterRules
from ntx_gds.protocol.tools.tool_choice import ToolConfig, arguments_schema
from ntx_gds.sampling.grammar import Grammars, json_rule
from ntx_gds.sampling.request import Constraint

Reasoning = Literal["none", "possible", "open", "closed", "channels"]

_ANY = "/(?s:.*)/"
_GAP = r"/[ \n]{1,4}/"
_BARE_START = r"\s*\[?\s*\{"


class AnswerGrammars:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars

    def prepare(
        self, reasoning: Reasoning, schema: dict[str, Any] | None, tools: ToolConfig | None
    ) -> Callable[[], Constraint | None]:
        """Compiles the grammar, if the answer needs one. The result gives a constraint for each choice."""
        if schema is None and not (tools and tools.enforced):
            return lambda: None
        try:
            if reasoning == "channels":
                rules = _channel_rules(self._grammars, schema, tools)
            else:
                rules = _answer_rules(self._grammars, reasoning, schema, tools)
            return self._grammars.lark(
                "\n".join(f"{name}: {rule}" for name, rule in rules.items())
            ).fresh
        except RequestError:
            raise
        except NtxError as error:
            raise self._blame(schema, tools) or RequestError(str(error), param="tools") from None

    def _blame(
        self, schema: dict[str, Any] | None, tools: ToolConfig | None
    ) -> RequestError | None:
        """Finds the schema at fault by compiling each alone."""
        functions = tools.functions if tools else []
        suspects = (
            [("response_format", "response_format", schema, False)] if schema is not None else []
        )
        suspects += [
            (f"the tool {each.name}", "tools", arguments_schema(each), not each.strict)
            for each in functions
        ]
        for name, param, suspect, lenient in suspects:
            try:
                self._grammars.json_schema(suspect, lenient=lenient)
            except NtxError as error:
                return RequestError(f"In {name}: {error}", param=param)
        return None


def _answer_rules(
    grammars: Grammars,
    reasoning: Reasoning,
    schema: dict[str, Any] | None,
    tools: ToolConfig | None,
) -> dict[str, str]:
    rules = {} if tools is None else _call_rules(grammars, tools)
    answers = ["calls"] if tools else []
    if schema is not None and not (tools and tools.required):
        rules["value"] = json_rule(schema)
        answers.append("value")
    elif tools and not tools.required:
        rules |= _text_rules(grammars, tools)
        answers.append("text")
    return _start_rules(reasoning, "text" in answers) | rules | {"answer": " | ".join(answers)}


def _start_rules(reasoning: Reasoning, free_text: bool) -> dict[str, str]:
    gap = "" if free_text else f"{_GAP}?"  # free text takes the white space itself
    if reasoning == "open":
        return {"start": f"thought {gap} answer", "thought[lazy]": f'{_ANY} "{CLOSE}"'}
    if reasoning == "possible":
        return {
            "start": f"(thought {gap})? answer",
            "thought[lazy]": f'{_GAP}? "{OPEN}" {_ANY} "{CLOSE}"',
        }
    return {"start": f"{gap} answer" if reasoning == "closed" else "answer"}


def _call_rules(grammars: Grammars, tools: ToolConfig) -> dict[str, str]:
    style, literal = tools.style, grammars.literal
    tagged = ParameterRules(grammars, style.tags) if style.tags else None
    number = '":" /[0-9]{1,4}/' if style.numbered else ""
    calls = {}
    for n, function in enumerate(tools.functions):
        head = f"{literal(style.before_name + function.name)} {number} {literal(style.after_name)}"
        arguments = _tagged_arguments(function, tagged) if tagged else _json_arguments(function)
        calls[f"call_{n}"] = f"{head} {arguments} {literal(style.closing)}"
    marker, opening = literal(style.markers[0]), literal(style.opening)
    more = (
        f"({literal(style.between)} {opening} call)*"
        if tools.several and style.between is not None
        else ""
    )
    return {
        "calls": f"({marker})? listed" if tools.bare and not style.before else f"{marker} listed",
        "listed": f"{literal(style.before)} {opening} begun",
        "begun": f"call {more} {literal(style.after)}",
        "call": " | ".join(calls),
        **calls,
        **(tagged.rules if tagged else {}),
    }


def _json_arguments(function: Function) -> str:
    """A grammar of their own, and so the root of their references."""
    return json_rule(arguments_schema(function), lenient=not function.strict)


def _tagged_arguments(function: Function, rules: ParameterRules) -> str:
    try:
        return rules.arguments(arguments_schema(function), lenient=not function.strict)
    except NtxError as error:
        raise RequestError(f"In the tool {function.name}: {error}", param="tools") from None


def _text_rules(grammars: Grammars, tools: ToolConfig) -> dict[str, str]:
    """Free text, up to a marker. It must not start like reasoning or a bare call, which have their own rules."""
    markers, other_starts = (
        tools.style.markers,
        rf"\s*{OPEN}|{_BARE_START}" if tools.bare else rf"\s*{OPEN}",
    )
    tokens = [rule for rule in map(grammars.literal, markers) if rule.startswith("<[")]
    forms = ["TEXT?", "up_to_marker listed", *(f"TEXT {token} listed" for token in tokens)]
    return {
        "text": " | ".join([*forms, "bare_start begun"] if tools.bare else forms),
        "bare_start[lazy]": f"/{_BARE_START}/",
        "up_to_marker[lazy]": f"TEXT ({' | '.join(map(json.dumps, markers))})",
        "TEXT": f"{_ANY} & ~/({other_starts})(?s:.*)/",
    }


def _channel_rules(
    grammars: Grammars, schema: dict[str, Any] | None, tools: ToolConfig | None
) -> dict[str, str]:
    """Harmony. It may reason only once, or a model that wants an answer which is not allowed would never stop."""
    literal = grammars.literal
    channel, message, next_message = (
        literal(CHANNEL),
        literal(MESSAGE),
        literal(f"{END}{START}assistant"),
    )
    rules = {
        "start": f'({channel} "analysis" {message} {_ANY} {next_message})? answer',
        "typed": f'(" "? {literal(CONSTRAIN)} "json" | " " "json")? {message}',
    }
    calls = {}
    for n, function in enumerate(tools.functions if tools else ()):
        recipient = literal(f" to={FUNCTIONS}{function.name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        calls[f"call_{n}"] = f"{header} typed {_json_arguments(function)}"
    answers = ["call"] if calls else []
    if schema is not None and not (tools and tools.required):
        answers.append(f'{channel} "final" typed {json_rule(schema)}')
    elif tools and not tools.required:
        answers.append(f'{channel} "final" {message} {_ANY}')
        answers.append(f'{channel} "commentary" {message} {_ANY} {next_message} call')
    return (
        rules
        | calls
        | ({"call": " | ".join(calls)} if calls else {})
        | {"answer": " | ".join(answers)}
    )
