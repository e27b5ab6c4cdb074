"""These pydantic models validate `tools` and `tool_choice`, and make them neutral."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from ntx_gds.protocol.request import Function, ToolChoice
from ntx_gds.protocol.validation.fields import Fields, FunctionName

_TOOL_SEARCH_PREFIX = "tool_search_tool"


class ToolFields(Fields):
    """Holds an item of `tools`. If its type is not `custom`, only Anthropic has its definition."""

    type: str = "custom"


class CustomTool(ToolFields):
    """Describes a tool that the client defines and runs."""

    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False
    defer_loading: bool = False


def _parse_tool(given: Any) -> ToolFields:
    tool = ToolFields.model_validate(given)
    return CustomTool.model_validate(given) if tool.type == "custom" else tool


AnyTool = Annotated[ToolFields, PlainValidator(_parse_tool)]


def to_functions(tools: Sequence[ToolFields]) -> list[Function]:
    """Converts the client's own tools, and leaves out the others."""
    custom_tools = [tool for tool in tools if isinstance(tool, CustomTool)]
    # A tool can be deferred only if the model can find it, with a search that the client runs.
    needs_server_search = any(tool.type.startswith(_TOOL_SEARCH_PREFIX) for tool in tools)
    can_defer = not needs_server_search and not all(tool.defer_loading for tool in custom_tools)
    return [
        Function(
            name=tool.name,
            description=tool.description,
            parameters=tool.input_schema,
            strict=tool.strict,
            is_deferred=can_defer and tool.defer_loading,
        )
        for tool in custom_tools
    ]


class ToolChoiceFields(Fields):
    """Holds `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_has_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self

    def to_tool_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice(mode="required", names=[self.name], parallel=False)
        parallel = not self.disable_parallel_tool_use
        if self.type == "any":
            return ToolChoice(mode="required", parallel=parallel)
        return ToolChoice(mode=self.type, parallel=parallel)
