"""These pydantic models validate the items of a request's `input`."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from ntx_gds.protocol.request import Json, PastCall
from ntx_gds.protocol.responses.reasoning_token import unpack_reasoning
from ntx_gds.protocol.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH_NAME, AnyTool, shown_name
from ntx_gds.protocol.validation.fields import Fields, Items
from ntx_gds.protocol.validation.past_arguments import read_arguments

# This maps each type of part that has text to the field that holds it.
_TEXT_FIELDS = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "summary_text": "text",
    "reasoning_text": "text",
    "refusal": "refusal",
}
_LEFT_OUT_NAMES = {"input_image": "An image", "input_file": "A file", "input_audio": "A sound"}


def _part_type(part: Any) -> str | None:
    part_type = part.get("type") if isinstance(part, dict) else None
    return part_type if isinstance(part_type, str) else None


def _part_text(part: Any) -> str:
    part_type = _part_type(part)
    if part_type not in _TEXT_FIELDS:
        raise ValueError(
            f"it has a part of type {part_type!r:.40}, and the model reads only text. "
            "Send parts of type input_text"
        )
    field = _TEXT_FIELDS[part_type]
    text = part.get(field)
    if not isinstance(text, str):
        raise ValueError(f"it has a {part_type} part without a string in its field {field}")
    return text


def _part_text_or_note(part: Any) -> str:
    """An agent cannot take a result out of its history, so refusing one would stop it for good."""
    part_type = _part_type(part)
    if part_type is None or part_type in _TEXT_FIELDS:
        return _part_text(part)
    name = _LEFT_OUT_NAMES.get(part_type, "Something")
    return f"[{name} was left out here, since this model reads only text.]"


def _join_parts(content: Any) -> Any:
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _join_result_parts(content: Any) -> Any:
    return "\n".join(map(_part_text_or_note, content)) if isinstance(content, list) else content


def _parse_arguments(arguments: Any) -> Any:
    return read_arguments(arguments) if isinstance(arguments, str) else arguments


_Text = Annotated[str, BeforeValidator(_join_parts)]
_ResultText = Annotated[str, BeforeValidator(_join_result_parts)]
_Arguments = Annotated[Json, BeforeValidator(_parse_arguments)]


class Item(Fields):
    """Holds an item. One that has no class of its own shows the model nothing."""

    type: str = "message"


class MessageItem(Item):
    """Holds a message. Content that comes as a list of parts becomes one line for each part."""

    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class AgentMessageItem(Item):
    """Holds a message from one of Codex's agents to another."""

    content: _ResultText


class ReasoningItem(Item):
    """Holds reasoning, in whichever of its three forms the client has kept."""

    content: _Text = ""
    encrypted_content: str = ""
    summary: _Text = ""

    @property
    def text(self) -> str:
        return self.content or unpack_reasoning(self.encrypted_content) or self.summary


class CallItem(Item):
    """Holds a past call of a tool that OpenAI defines and the client runs, such as `shell`."""

    call_id: str | None = None
    action: Json = {}
    operation: Json = {}

    def to_call(self) -> PastCall:
        name = self.type.removesuffix("_call")
        return PastCall(id=self.call_id, name=name, arguments=self.action or self.operation)


class FunctionCallItem(CallItem):
    """Holds a past call of a function."""

    name: str
    namespace: str | None = None
    arguments: _Arguments = {}

    def to_call(self) -> PastCall:
        name = shown_name(self.name, self.namespace)
        return PastCall(id=self.call_id, name=name, arguments=self.arguments)


class CustomCallItem(CallItem):
    """Holds a past call of a custom tool."""

    name: str
    namespace: str | None = None
    input: str = ""

    def to_call(self) -> PastCall:
        name = shown_name(self.name, self.namespace)
        return PastCall(id=self.call_id, name=name, arguments={CUSTOM_ARGUMENT: self.input})


class ToolSearchCallItem(FunctionCallItem):
    """Holds a past search for tools."""

    name: str = TOOL_SEARCH_NAME


class ResultItem(Item):
    """Holds the result of a function or of a custom tool."""

    call_id: str | None = None
    output: _ResultText


def _other_output_to_text(output: Any) -> str:
    if isinstance(output, str):
        return output
    if _part_type(output) == "computer_screenshot":
        return _part_text_or_note({"type": "input_image"})
    return json.dumps(output, ensure_ascii=False)


class OtherResultItem(ResultItem):
    """Holds the result of a `CallItem`. Each tool has a shape of its own for that."""

    output: Annotated[str, BeforeValidator(_other_output_to_text)] = ""


class ToolsItem(Item):
    """Adds tools. With a `call_id` it is also the result of the search that found them."""

    call_id: str | None = None
    tools: Items[AnyTool]


class ReasoningFields(Fields):
    """Holds the `reasoning` of a request, or of an item that changes it."""

    effort: str | None = None
    summary: str | None = None


def _refuse_update(value: Any) -> None:
    raise ValueError("an item can change only the reasoning. Set this in the request itself")


class ConfigurationItem(Item):
    """Changes the reasoning effort."""

    reasoning: ReasoningFields = ReasoningFields()
    text: Annotated[None, PlainValidator(_refuse_update)] = None
    tools: Annotated[None, PlainValidator(_refuse_update)] = None


_CLASS_BY_TYPE: dict[str, type[Item]] = {
    "message": MessageItem,
    "agent_message": AgentMessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": ResultItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": ResultItem,
    "additional_tools": ToolsItem,
    "tool_search_output": ToolsItem,
    "configuration_update": ConfigurationItem,
    "shell_call": CallItem,
    "shell_call_output": OtherResultItem,
    "local_shell_call": CallItem,
    "local_shell_call_output": OtherResultItem,
    "apply_patch_call": CallItem,
    "apply_patch_call_output": OtherResultItem,
    "computer_call": CallItem,
    "computer_call_output": OtherResultItem,
}
# These come from OpenAI's hosted features, as do `mcp_*` and all other calls and their outputs.
_HOSTED_TYPES = (
    "compaction",
    "current_time_reminder",
    "program",
    "program_output",
    "reasoning_deadline",
)


def _parse_item(value: Any) -> Item:
    item = Item.model_validate(value)
    if item.type in _CLASS_BY_TYPE:
        return _CLASS_BY_TYPE[item.type].model_validate(value)
    if item.type == "tool_search_call" and value.get("call_id"):  # A hosted search has no id.
        return ToolSearchCallItem.model_validate(value)
    is_hosted_call = item.type.startswith("mcp_") or item.type.endswith(("_call", "_call_output"))
    if is_hosted_call or item.type in _HOSTED_TYPES:
        return item
    raise ValueError(
        f"its type {item.type!r:.40} is not supported. "
        "Send messages, reasoning, and tool calls with their outputs"
    )


class _Input(Fields):
    input: Items[Annotated[Item, PlainValidator(_parse_item)]]


def parse_items(items: list[Json]) -> list[Item]:
    """Validates items that hold no references. An error names a path such as `input[2].role`."""
    return _Input.parse({"input": items}).input
