r"""This module writes the grammar of arguments that stand between tags.

llguidance enforces a JSON schema only on JSON text, so each parameter gets its own piece of Lark.
Take a required string `city`, and an optional integer `days`. GLM writes

    <arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>

and the grammar, somewhat shortened, is

    ("<arg_key>" "city" "</arg_key><arg_value>" VALUE_1)
    ("<arg_key>" "days" "</arg_key><arg_value>" json_2 "</arg_value>")?

    ENDED_0: /(?s:.*)/ "</arg_value>"
    VALUE_1: ENDED_0 & ~(ENDED_0 "<" /(?s:.*)/)
    json_2: %json {"allOf": [{"type": "integer"}]}

That is for a strict tool, whose arguments come in the schema's order. Other tools take any order.
A simple string is raw text, as the model expects. Any other value is JSON, even a string with a
`pattern`. answers/grammar.py explains the Lark syntax.
"""

import json
from functools import cache

from ntx_gds.errors import NtxError
from ntx_gds.protocol.tools.argument_rules import (
    MAX_UNORDERED,
    ArgumentRules,
    allows_unnamed,
    lark_string,
    whole_object_keywords,
)
from ntx_gds.protocol.tools.formats import ArgumentTags, ToolCallFormat
from ntx_gds.protocol.tools.gemma_grammar import GemmaArgumentRules
from ntx_gds.protocol.tools.parameters import Parameter, Parameters
from ntx_gds.sampling.grammar import GrammarCompiler, schema_text
from ntx_gds.sampling.schemas.keywords import Schema

MAX_BREAKS_AFTER_VALUE = 2  # So many line breaks may stand between a raw value and the next tag.

_ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = "/[A-Za-z0-9_.-]{1,64}/"


def is_written_raw(parameter: Parameter, tags: ArgumentTags, *, lenient: bool) -> bool:
    """Tells whether the grammar has a parameter's value written as raw text, and not as JSON."""
    if lenient and parameter.takes_any_string:
        return True
    if not parameter.is_simple_string:
        return False
    end_tag = tags.after_value.strip()
    return not any(end_tag in string for string in parameter.enum_strings)


def make_argument_rules(grammars: GrammarCompiler, tool_format: ToolCallFormat) -> ArgumentRules:
    """Returns an empty collection of rules for the arguments of a format."""
    if tool_format.tags:
        return TaggedArgumentRules(grammars, tool_format)
    return GemmaArgumentRules() if tool_format.has_gemma_syntax else ArgumentRules()


def is_token_literal(lark: str) -> bool:
    """Tells whether a result of `GrammarCompiler.literal` starts with a token id, not text."""
    return lark.startswith("<[")


class TaggedArgumentRules(ArgumentRules):
    """Collects the rules for arguments that stand between tags."""

    def __init__(self, grammars: GrammarCompiler, tool_format: ToolCallFormat) -> None:
        super().__init__()
        assert tool_format.tags
        self._literal = cache(grammars.literal)  # Every parameter has the same few tags.
        self._format = tool_format
        self._tags = tool_format.tags

    def add_function(self, schema: Schema, *, lenient: bool) -> str:
        schema_text(schema)  # This call only checks the schema's size and depth.
        parameters = Parameters(schema)
        if not lenient:
            _check_enforceable(parameters)

        if not parameters.named and allows_unnamed(parameters.schema):
            argument = self._argument(_ANY_KEY, parameters.additional, parameters.root, lenient)
            return f"({argument})*"

        arguments = {
            key: self._argument(self._key_literal(key), parameter, parameters.root, lenient)
            for key, parameter in parameters.writable.items()
        }
        if lenient and 1 < len(arguments) <= MAX_UNORDERED:
            return self._any_order(arguments, parameters.required)
        required = set(parameters.required)
        return " ".join(
            f"({argument})" if key in required else f"({argument})?"
            for key, argument in arguments.items()
        )

    def _key_literal(self, key: str) -> str:
        if not key or key != key.strip() or self._tags.after_key in key:
            raise NtxError(
                f"This model cannot write the parameter name {key!r:.60} between its tags. "
                "Rename it."
            )
        return lark_string(key)

    def _argument(self, key: str, parameter: Parameter, root: Schema, lenient: bool) -> str:
        """Returns the expression for one argument with its tags. `key` is already Lark."""
        tags = self._tags
        is_raw = is_written_raw(parameter, tags, lenient=lenient)
        alternatives = []
        if is_raw:
            if parameter.is_free_text:
                text = self._free_text(parameter.min_length)
            else:
                text = self._limited_text(parameter)
            after_key = self._literal(tags.after_key + tags.string_flag + tags.before_value)
            alternatives.append(f"{after_key} {text}")
        # Where a flag marks raw text as a string, any other type must be written as JSON.
        if not is_raw or (tags.json_flag and parameter.types != {"string"}):
            after_key = self._literal(tags.after_key + tags.json_flag + tags.before_value)
            rule_name = self._json_value(parameter, root, lenient=lenient)
            alternatives.append(f"{after_key} {rule_name} {self._literal(tags.after_value)}")
        return f"{self._literal(tags.before_key)} {key} ({' | '.join(alternatives)})"

    def _free_text(self, min_length: int) -> str:
        """Returns the expression for a raw string that may quote its end tag, and for that tag.

        The string ends at the first end tag that another tag follows. The lexeme cannot go on with
        the `<` of that tag, so it ends there. `RawValueReader` must find the same end.
        """
        end_tag = self._tags.after_value.strip()
        line_breaks = rf"/\n{{0,{MAX_BREAKS_AFTER_VALUE}}}/"
        text = f"/(?s:.{{{min_length},}})/"
        if self._tags.ends_on_own_line:  # An end tag within a line may close XML in the value.
            has_element = f"{_ANY_TEXT} {json.dumps(self._tags.element_start)} {_ANY_TEXT}"
            text = rf'({text} & ({_ANY_TEXT} "\n" | ~({has_element})))'
        ended = self._add_rule("ENDED_{}", f"{text} {json.dumps(end_tag)} {line_breaks}")
        value = self._add_rule("VALUE_{}", f'{ended} & ~({ended} "<" {_ANY_TEXT})')
        if self._format.has_common_end_tag:
            # If the next tag is none of the format's, the string goes on to a later end tag.
            own_tags = " | ".join(map(json.dumps, self._format.tags_after_value))
            rest = f'("<" {_ANY_TEXT}) & ~(({own_tags}) {_ANY_TEXT})'
            any_ended = f"{_ANY_TEXT} {json.dumps(end_tag)} {line_breaks}"
            more = f'{rest} & ({any_ended}) & ~({any_ended} "<" {_ANY_TEXT})'
            value += f" {self._add_rule('MORE_{}', more)}*"

        end_literal = self._literal(end_tag)
        if not is_token_literal(end_literal):
            return value
        open_text = self._add_rule("TEXT_{}", f'{text} & ~({ended} ("<" {_ANY_TEXT})?)')
        return f"({value} | {open_text} {end_literal} {line_breaks})"

    def _limited_text(self, parameter: Parameter) -> str:
        """Returns the expression for a raw string with listed values or bounds, and its end tag.

        llguidance cannot intersect a long count with another pattern, as `_free_text` would need.
        So the string is in one lazy lexeme with its end tag, and the first such tag ends it. Where
        the format ends the line after the tag, one in the middle of a line is part of the string.
        """
        end_tag = self._tags.after_value.strip()
        space_before, _, space_after = self._tags.after_value.partition(end_tag)

        strings = list(parameter.enum_strings)
        if "null" in parameter.types and not self._tags.json_flag:
            strings += ["null", "None"]
        alternatives = [lark_string(string + space_before) for string in strings]
        if parameter.length_bounds:
            minimum, maximum = parameter.length_bounds
            repeat = f"{minimum}," if maximum is None else f"{minimum},{maximum}"
            optional_space = f"{json.dumps(space_before)}?" if space_before else ""
            alternatives.append(f"/(?s:.{{{repeat}}})/ {optional_space}")
        text = self._add_rule("TEXT_{}", " | ".join(alternatives))

        closed_text = self._add_rule("text_{}[lazy]", f"{text} {json.dumps(end_tag + space_after)}")
        end_literal = self._literal(end_tag + space_after)
        if is_token_literal(end_literal):
            closed_text += f" | {text} {end_literal}"
        return f"({closed_text})"


def _check_enforceable(parameters: Parameters) -> None:
    unenforceable = whole_object_keywords(parameters)
    if unenforceable:
        raise NtxError(
            "The schema cannot be enforced: this model writes each argument apart, "
            f"so {min(unenforceable)} cannot apply to them together. "
            "Move it into a property, or turn strict off."
        )
