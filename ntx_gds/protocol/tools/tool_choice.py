"""This module works out what `tools`, `tool_choice` and `parallel_tool_calls` ask of an answer."""

from dataclasses import dataclass
from functools import cached_property

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import ChatRequest, Function
from ntx_gds.protocol.tools.formats import KNOWN_FORMAT_NAMES, ToolCallFormat
from ntx_gds.protocol.tools.parameters import Parameters
from ntx_gds.sampling.schemas.wrappers import arguments_of


@dataclass(frozen=True, kw_only=True)
class ToolConfig:
    """Says which tool calls the answers of one request may make, and in which format."""

    format: ToolCallFormat
    functions: list[Function]  # Only these may be called.
    required: bool  # The answer must make a call.
    parallel: bool  # The answer may make several calls.
    marker_optional: bool  # The answer may start with a call that has no marker.
    constrained: bool  # A grammar enforces all this. Otherwise the calls are only parsed.

    @cached_property
    def parameters(self) -> dict[str, Parameters]:
        """Maps each function's name to its parameters."""
        return {
            function.name: Parameters(arguments_of(function.parameters), is_strict=function.strict)
            for function in self.functions
        }


def make_tool_config(request: ChatRequest, tool_format: ToolCallFormat | None) -> ToolConfig | None:
    """Validates a request's tool fields. Returns None if the request offers no tools."""
    required = request.tool_choice.mode == "required"
    if not request.offers_tools:
        if required:
            message = "tool_choice asks for a call, but there are no tools. Add tools."
            raise RequestError(message, param="tool_choice")
        return None
    if tool_format is None:
        raise RequestError(
            f"This model's chat template has no tool calls in the {KNOWN_FORMAT_NAMES} style. "
            "Remove tools, or use a model of those families.",
            param="tools",
            code="unsupported_parameter",
        )

    functions = _allowed_functions(request)
    parallel = request.tool_choice.parallel
    has_schema = request.options.constrains_answer
    excludes_tools = len(functions) < len(request.tools)
    has_strict_tool = any(function.strict for function in functions)
    # An answer in JSON could be taken for a call, so beside a schema the marker is needed.
    may_answer_in_json = has_schema and not required
    return ToolConfig(
        format=tool_format,
        functions=functions,
        required=required,
        parallel=parallel,
        marker_optional=tool_format.marker_optional and not may_answer_in_json,
        constrained=required or not parallel or excludes_tools or has_strict_tool or has_schema,
    )


def _allowed_functions(request: ChatRequest) -> list[Function]:
    """Returns the functions that `tool_choice` names, or all of them if it names none."""
    functions = {function.name: function for function in request.tools}
    if len(functions) < len(request.tools):
        raise RequestError("Two tools have the same name. Rename one.", param="tools")
    if request.tool_choice.names is None:
        return list(functions.values())

    allowed = {}
    for name in request.tool_choice.names:
        if name not in functions:
            raise _unknown_tool_error(name)
        allowed[name] = functions[name]
    if not allowed:
        raise _unknown_tool_error("nothing")
    return list(allowed.values())


def _unknown_tool_error(name: str) -> RequestError:
    message = f"tool_choice names {name}, which is not in tools. Name one that is."
    return RequestError(message, param="tool_choice")
