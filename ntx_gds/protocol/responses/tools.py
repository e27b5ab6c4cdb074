"""This module shows each kind of tool to the model as a function, and finds it again by name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.chat_request import FunctionFields
from ntx_gds.protocol.request import MAX_TOOLS, Function, Json
from ntx_gds.protocol.validation.fields import Fields, FunctionName, Items
from ntx_gds.protocol.validation.past_arguments import read_arguments

CUSTOM_ARGUMENT = "input"  # A custom tool is shown as a function with this one string argument.
TOOL_SEARCH_NAME = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_SYNTAX_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}

ToolKind = Literal["function", "custom", "tool_search"]


def shown_name(name: str, namespace: str | None) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def custom_input(arguments_text: str) -> str:
    """Returns a custom tool's input from a whole call, even if the model misnamed the argument."""
    arguments = read_arguments(arguments_text)
    values = list(arguments.values()) or [""]
    value = arguments.get(CUSTOM_ARGUMENT, values[0] if len(values) == 1 else None)
    return value if isinstance(value, str) else arguments_text


class FunctionTool(FunctionFields):
    """Describes a function, with the fields that the chat API nests in `function`."""

    type: Literal["function"]


class CustomFormat(Fields):
    """Says what a custom tool's input looks like."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_has_grammar(self) -> Self:
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("the type grammar needs a syntax and a definition")
        return self


class CustomTool(Fields):
    """Describes a tool whose input is one text."""

    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")

    def to_function(self) -> Function:
        """Some templates omit the descriptions of parameters, so the format is in the tool's."""
        usage = f"Put the tool's whole input, as plain text, in the argument `{CUSTOM_ARGUMENT}`."
        if self.format.type == "grammar" and self.format.syntax:
            syntax = _SYNTAX_NAMES[self.format.syntax]
            usage += f" That text must match this {syntax}:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
            "required": [CUSTOM_ARGUMENT],
        }
        description = _paragraphs(self.description, usage)
        return Function(name=self.name, description=description, parameters=parameters)


class ToolSearchTool(Fields):
    """Describes a search for more tools that the client runs, as Codex does for MCP servers."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None

    def to_function(self) -> Function:
        return Function(
            name=TOOL_SEARCH_NAME, description=self.description, parameters=self.parameters
        )


class HostedTool(Fields):
    """Stands for a tool that OpenAI runs or defines, such as web search. It is left out."""

    type: str


_Callable = FunctionTool | CustomTool | ToolSearchTool


def _parse_member(value: Any) -> _Callable | HostedTool:
    tool_type = HostedTool.model_validate(value).type
    if tool_type == "function":
        return FunctionTool.model_validate(value)
    if tool_type == "custom":
        return CustomTool.model_validate(value)
    if tool_type == "tool_search" and value.get("execution") == "client":
        return ToolSearchTool.model_validate(value)
    return HostedTool(type=tool_type)


class NamespaceTool(Fields):
    """Groups tools under a name, which their calls carry."""

    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: Items[Annotated[_Callable | HostedTool, PlainValidator(_parse_member)]]


Tool = _Callable | HostedTool | NamespaceTool


def _parse_tool(value: Any) -> Tool:
    if HostedTool.model_validate(value).type == "namespace":
        return NamespaceTool.model_validate(value)
    return _parse_member(value)


AnyTool = Annotated[Tool, PlainValidator(_parse_tool)]


def echo_tools(tools: Iterable[Tool]) -> list[Json]:
    """Returns the `tools` of a response, which are those that the model was given."""
    echoed = []
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            fields = tool.model_dump(exclude={"tools"})
            echoed.append(fields | {"tools": echo_tools(tool.tools)})
        elif not isinstance(tool, HostedTool):
            echoed.append(tool.model_dump(exclude_none=True))
    return echoed


@dataclass(frozen=True)
class Callee:
    """Names a tool as the client does."""

    kind: ToolKind
    name: str
    namespace: str | None = None


class Toolbox:
    """Holds a request's tools as functions.

    The tools that a search found are described in its result and not listed with the others, so
    that a search leaves the start of the prompt as it was.
    """

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._functions: dict[str, Function] = {}
        self._callees: dict[str, Callee] = {}
        for function, callee in _flatten(tools):
            if function.name in self._functions:
                message = f"Two tools have the name {function.name}. Rename one."
                raise RequestError(message, param="tools")
            self._put(function, callee)

    def add(self, tools: Iterable[Tool], *, were_found: bool) -> None:
        """Adds the tools of an input item. One that has an earlier tool's name replaces it."""
        for function, callee in _flatten(tools):
            earlier = self._functions.get(function.name)
            is_listed = earlier is not None and not earlier.is_deferred
            self._put(replace(function, is_deferred=were_found and not is_listed), callee)

    @property
    def functions(self) -> list[Function]:
        return list(self._functions.values())

    def resolve(self, name: str) -> str:
        """Returns a tool's shown name. Its namespace may be left out or joined by a dot."""
        if name in self._callees:
            return name
        matches = [
            shown
            for shown, callee in self._callees.items()
            if name in (callee.name, f"{callee.namespace}.{callee.name}")
        ]
        return matches[0] if len(matches) == 1 else name

    def callee(self, name: str) -> Callee:
        """Returns the tool that the model called. It is for the client to refuse an unknown one."""
        return self._callees.get(self.resolve(name), Callee("function", name))

    def _put(self, function: Function, callee: Callee) -> None:
        self._functions[function.name] = function
        self._callees[function.name] = callee
        if len(self._functions) > MAX_TOOLS:
            raise RequestError(f"There are over {MAX_TOOLS} tools. Remove some.", param="tools")


def describe_found(tools: Iterable[Tool]) -> str:
    """Returns the result of a search for tools, as the model sees it."""
    lines = [function.describe() for function, _ in _flatten(tools)]
    return "\n".join(["You can now call these tools:", *lines]) if lines else "No tool was found."


def _flatten(tools: Iterable[Tool]) -> Iterator[tuple[Function, Callee]]:
    """Yields the tools that can be called, each under its shown name."""
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from _flatten_namespace(tool)
        elif not isinstance(tool, HostedTool):
            function = tool.to_function()
            yield function, Callee(tool.type, function.name)


def _flatten_namespace(namespace: NamespaceTool) -> Iterator[tuple[Function, Callee]]:
    """A namespace's description can be long, so only its first tool has it."""
    for index, (function, callee) in enumerate(_flatten(namespace.tools)):
        description = function.description
        if index == 0 and namespace.description:
            note = f"About the {namespace.name} tools: {namespace.description}"
            description = _paragraphs(description, note)
        name = shown_name(function.name, namespace.name)
        shown = replace(function, name=name, description=description)
        yield shown, replace(callee, namespace=namespace.name)


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)
