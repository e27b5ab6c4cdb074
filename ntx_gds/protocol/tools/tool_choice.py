"""What a request's tool fields ask of the answer."""

from dataclasses import dataclass
from functools import cached_property

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.request import ChatRequest, Function
from ntx_gds.protocol.tools.formats import KNOWN, ToolCallFormat
from ntx_gds.protocol.tools.parameters import Parameters, Schema


@dataclass(frozen=True)
class ToolConfig:
    style: ToolCallFormat
    functions: list[Function]  # those that may be called
    required: bool
    several: bool  # calls in one answer
    bare: bool  # a call needs no marker
    enforced: bool  # by a grammar

    @cached_property
    def parameters(self) -> dict[str, Parameters]:
        return {
            function.name: Parameters(arguments_schema(function)) for function in self.functions
        }


def arguments_schema(function: Function) -> Schema:
    return (function.parameters or {"additionalProperties": False}) | {"type": "object"}


def offers_tools(request: ChatRequest) -> bool:
    return bool(request.tools) and not (request.tool_choice and request.tool_choice.mode == "none")


def tool_config_for(request: ChatRequest, style: ToolCallFormat | None) -> ToolConfig | None:
    choice = request.tool_choice
    required = choice is not None and choice.mode == "required"
    if not offers_tools(request):
        if required:
            raise RequestError(
                "tool_choice asks for a call, but there are no tools. Add tools.",
                param="tool_choice",
            )
        return None
    if style is None:
        raise RequestError(
            f"This model's chat template has no tool calls in the {KNOWN} style. "
            "Remove tools, or use a model of those families.",
            param="tools",
            code="unsupported_parameter",
        )
    functions, has_schema = _callable(request), request.answer_schema() is not None
    several = request.parallel_tool_calls and not (choice and choice.single)
    limited = (
        not several or len(functions) < len(request.tools) or any(each.strict for each in functions)
    )
    bare = style.bare and (
        required or not has_schema
    )  # or an answer in JSON could be taken for a call
    return ToolConfig(
        style, functions, required, several, bare, enforced=required or limited or has_schema
    )


def _callable(request: ChatRequest) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in request.tools}
    if len(functions) < len(request.tools):
        raise RequestError("Two tools have the same name. Rename one.", param="tools")
    if not request.tool_choice or request.tool_choice.tools is None:
        return list(functions.values())
    names = dict.fromkeys(tool.function.name for tool in request.tool_choice.tools)
    if not names or names.keys() - functions:
        named = next((name for name in names if name not in functions), "nothing")
        raise RequestError(
            f"tool_choice names {named}, which is not in tools. Name one that is.",
            param="tool_choice",
        )
    return [functions[name] for name in names]
