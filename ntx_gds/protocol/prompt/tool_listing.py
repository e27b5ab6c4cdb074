"""This module gives a template the tools in the fullest form that it can write."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ntx_gds.chat.template import ChatTemplate, TemplateError
from ntx_gds.protocol.prompt.plain_schemas import plain_schema, typed_schema
from ntx_gds.protocol.prompt.template_messages import to_template_tools
from ntx_gds.protocol.request import Function, Json
from ntx_gds.sampling.schemas.keywords import dict_at, subschemas

PLAIN_TOOL = Function(
    name="probe",
    description="Takes a text.",
    parameters={
        "type": "object",
        "properties": {"text": {"type": "string", "description": "The text."}},
        "required": ["text"],
    },
)
_DEFINED_TEXT = "DefinitionProbe"
_KEYWORDS = {"description", "type", "properties", "required", "nullable"}
_REFERENCE = {"$ref": "#/$defs/record"}
_DEFINITIONS = {"$defs": {"record": {"type": "object", "properties": {_DEFINED_TEXT: {}}}}}


class ToolListing:
    """Rewrites tools for one template. Threads may share one."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def fullest(self, tools: Sequence[Function]) -> list[Function]:
        """Returns the tools as they are, unless the template would hide parts of their schemas."""
        return [tool if self._is_printed_whole(tool) else self._plain_form(tool) for tool in tools]

    def writable(self, tools: Sequence[Function]) -> list[Function]:
        """Returns each tool in the first form that the template writes without failing.

        It renders each tool alone, so it is for when `fullest` has failed.
        """
        if not self._prompt(PLAIN_TOOL):  # No form would help.
            return self.fullest(tools)
        return [self._writable_form(tool) for tool in tools]

    def _plain_form(self, tool: Function) -> Function:
        """Rewrites a tool's schema. What the template would still hide goes in the description."""
        plain = _with_plain_schema(tool)
        parts = list(_walk(plain.parameters or {}))
        has_union = any("oneOf" in part for part in parts[1:])
        has_keyword_name = any(dict_at(part, "properties").keys() & _KEYWORDS for part in parts)
        hides_union = has_union and not self._shows_unions
        if hides_union or (has_keyword_name and not self._shows_keyword_names):
            return replace(plain, description=_description_with_schema(tool))
        return plain

    def _writable_form(self, tool: Function) -> Function:
        (fullest,) = self.fullest([tool])
        if self._prompt(fullest):
            return fullest
        typed = _with_typed_schema(tool)
        return typed if self._prompt(typed) else _with_schema_in_description(tool)

    def _is_printed_whole(self, tool: Function) -> bool:
        if "tools" not in self._template.source:  # We list the tools ourselves.
            return True
        if "properties" in (tool.parameters or {}):
            return self._prints_schemas
        return self._prints_schemas_without_properties

    @cached_property
    def _prints_schemas(self) -> bool:
        nested = {"anyOf": [_REFERENCE], "description": "A record."}
        return self._shows_definition({"type": "object", "properties": {"record": nested}})

    @cached_property
    def _prints_schemas_without_properties(self) -> bool:
        return self._shows_definition(_REFERENCE)

    @cached_property
    def _shows_unions(self) -> bool:
        choice = {"type": "string", "enum": [_DEFINED_TEXT]}
        return not self._hides({"text": {"oneOf": [choice, {"type": "number"}]}})

    @cached_property
    def _shows_keyword_names(self) -> bool:
        """Gemma 4's first templates skip a parameter with a name such as `description`."""
        return not self._hides({"description": {"type": "string", "description": _DEFINED_TEXT}})

    def _hides(self, properties: Json) -> bool:
        """Tells whether the template takes these parameters, but leaves out the probe's text."""
        schema = {"type": "object", "properties": properties}
        prompt = self._prompt(replace(PLAIN_TOOL, parameters=schema))
        return bool(prompt) and _DEFINED_TEXT not in prompt

    def _shows_definition(self, schema: Json) -> bool:
        return _DEFINED_TEXT in self._prompt(replace(PLAIN_TOOL, parameters=schema | _DEFINITIONS))

    def _prompt(self, tool: Function) -> str:
        """Returns a prompt with the tool, which is empty if the template fails."""
        messages = [{"role": "user", "content": "Hi"}]
        try:
            return self._template.render(messages, to_template_tools([tool]))
        except TemplateError:
            return ""


def _with_plain_schema(tool: Function) -> Function:
    if tool.parameters is None:
        return tool
    return replace(tool, parameters=plain_schema(tool.parameters))


def _with_typed_schema(tool: Function) -> Function:
    schema = plain_schema(tool.parameters or {}) | {"type": "object"}
    return replace(tool, description=tool.description or "", parameters=typed_schema(schema))


def _with_schema_in_description(tool: Function) -> Function:
    """Lists only the parameters' names and types, and gives the schema as text."""
    schema = _with_typed_schema(tool).parameters or {}
    properties = {
        key: {"type": "string" if value["type"] == "string" else "any", "description": ""}
        for key, value in schema["properties"].items()
    }
    outline = {"type": "object", "properties": properties, "required": schema["required"]}
    return replace(tool, description=_description_with_schema(tool), parameters=outline)


def _description_with_schema(tool: Function) -> str:
    schema_text = json.dumps(tool.parameters, ensure_ascii=False)
    description = f"{tool.description or ''} Its arguments fit this JSON schema: {schema_text}"
    return description.lstrip()


def _walk(schema: Json) -> Iterator[Json]:
    """Yields a schema, and then all those inside it."""
    yield schema
    for _, part in subschemas(schema):
        if isinstance(part, dict):
            yield from _walk(part)
