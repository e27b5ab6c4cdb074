"""These pydantic models validate a request to /v1/responses, and make it neutral."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.chat_extensions import ChatExtensions
from ntx_gds.protocol.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AnswerOptions,
    ChatRequest,
    Json,
    Message,
    ToolChoice,
)
from ntx_gds.protocol.responses.conversation import to_messages
from ntx_gds.protocol.responses.input_items import ConfigurationItem, Item, ReasoningFields
from ntx_gds.protocol.responses.tools import (
    TOOL_SEARCH_NAME,
    AnyTool,
    Toolbox,
    echo_tools,
    shown_name,
)
from ntx_gds.protocol.validation.fields import Count, Fields, Items, JsonSchema, NumTopLogprobs
from ntx_gds.protocol.validation.sampling_fields import NOT_SET, SamplingFields

MAX_ITEMS = 4 * MAX_MESSAGES  # An assistant's message is several items.
_REASONING_SUMMARIES = ("auto", "concise", "detailed")


def _string_to_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _not_set_to_none(value: Any) -> Any:
    return None if value == NOT_SET else value


def _mode_to_object(value: Any) -> Any:
    if value in ("none", "auto", "required"):
        return {"type": "mode", "mode": value}
    if not isinstance(value, dict):
        raise ValueError('it must be none, auto, required, or {"type": "function", "name": ...}')
    return value


class ToolName(Fields):
    """Names a tool in `tool_choice`."""

    type: str
    name: str | None = None
    namespace: str | None = None

    @model_validator(mode="after")
    def _check_has_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and self.name is None:
            raise ValueError(f"the type {self.type} needs a name beside it")
        return self

    def shown_names(self, toolbox: Toolbox) -> list[str]:
        """Returns the functions that this stands for. A hosted tool has none."""
        if self.type in ("function", "custom") and self.name is not None:
            return [toolbox.resolve(shown_name(self.name, self.namespace))]
        names = [function.name for function in toolbox.functions]
        if self.type == "namespace":
            return [name for name in names if toolbox.callee(name).namespace == self.name]
        is_offered_search = self.type == "tool_search" and TOOL_SEARCH_NAME in names
        return [TOOL_SEARCH_NAME] if is_offered_search else []


class ToolChoiceFields(ToolName):
    """Holds `tool_choice`, which is a mode, one tool, or a mode with `allowed_tools`."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[Items[ToolName], Field(max_length=MAX_TOOLS)] = []

    def to_choice(self, toolbox: Toolbox, *, parallel: bool) -> ToolChoice:
        """Returns the neutral choice. If only hosted tools are allowed, the answer is text."""
        if self.type == "mode":
            return ToolChoice(mode=self.mode, parallel=parallel)
        is_list = self.type == "allowed_tools"
        tools = self.tools if is_list else [self]
        names = list(dict.fromkeys(name for tool in tools for name in tool.shown_names(toolbox)))
        if not names:
            return ToolChoice(mode="none")
        if is_list:
            return ToolChoice(mode=self.mode, names=names, parallel=parallel)
        return ToolChoice(mode="required", names=names, parallel=False)

    def echo(self) -> Json | str:
        return self.mode if self.type == "mode" else self.model_dump(exclude_unset=True)


class TextFormat(Fields):
    """Holds `text.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    definition: JsonSchema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_has_schema(self) -> Self:
        if self.type == "json_schema" and self.definition is None:
            raise ValueError('the type json_schema needs "schema" beside it')
        return self

    def answer_schema(self) -> Json | None:
        """Returns the JSON schema that the answer must follow, or None for free text."""
        if self.type == "text":
            return None
        return self.definition if self.type == "json_schema" else {"type": "object"}

    def echo(self) -> Json:
        if self.type == "json_schema":
            return self.model_dump(by_alias=True)
        return {"type": self.type}


class TextFields(Fields):
    """Holds `text`."""

    format: TextFormat = TextFormat(type="text", schema=None)


class ResponsesBody(ChatExtensions, SamplingFields):
    """Holds a request to /v1/responses. Its items are validated once references are resolved."""

    input: Annotated[
        Items[Json], Field(max_length=MAX_ITEMS), BeforeValidator(_string_to_items)
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    include: Items[str] = []
    metadata: Json = {}
    max_output_tokens: Annotated[Count | None, BeforeValidator(_not_set_to_none)] = None
    top_logprobs: NumTopLogprobs = 0
    text: TextFields = TextFields()
    tools: Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoiceFields, BeforeValidator(_mode_to_object)] = ToolChoiceFields(
        type="mode"
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningFields = ReasoningFields()

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    @property
    def wants_summary(self) -> bool:
        return self.reasoning.summary in _REASONING_SUMMARIES

    @property
    def wants_encrypted_reasoning(self) -> bool:
        return not self.store or "reasoning.encrypted_content" in self.include

    def answer_options(self) -> AnswerOptions:
        options = super().answer_options()
        own_schema = self.text.format.answer_schema()
        return replace(
            options,
            max_tokens=self.max_output_tokens or options.max_tokens,
            top_logprobs=self.top_logprobs,
            json_schema=options.json_schema if own_schema is None else own_schema,
        )

    def to_request(self, items: Sequence[Item], toolbox: Toolbox) -> ChatRequest:
        """Returns the neutral request. `items` are those of the whole conversation."""
        tool_choice = self.tool_choice.to_choice(toolbox, parallel=self.parallel_tool_calls)
        if self.tools and not toolbox.functions and tool_choice.names is None:
            tool_choice = ToolChoice(mode="none")  # All of the tools were hosted.
        effort = self.reasoning.effort
        for item in items:
            if isinstance(item, ConfigurationItem):
                effort = item.reasoning.effort or effort
        return ChatRequest(
            messages=self._to_messages(items),
            options=self.answer_options(),
            tools=toolbox.functions,
            tool_choice=tool_choice,
            continues=self.continues(),
            reasoning_effort=effort,
            reasoning_budget=self.max_reasoning_tokens(),
            template_variables=self.chat_template_kwargs,
        )

    def echo(self) -> Json:
        """Returns the fields that a response repeats from its request."""
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "metadata": self.metadata,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_logprobs": self.top_logprobs,
            "text": {"format": self.text.format.echo()},
            "tools": echo_tools(self.tools),
            "tool_choice": self.tool_choice.echo(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning.model_dump(),
            "truncation": "disabled",
        }

    def _to_messages(self, items: Sequence[Item]) -> list[Message]:
        messages = to_messages(items)
        if self.instructions:
            messages.insert(0, Message(role="system", content=self.instructions))
        if not messages:
            message = "input is missing, or has no message. Add one."
            raise RequestError(message, param="input", code="missing_required_parameter")
        if len(messages) > MAX_MESSAGES:
            message = f"The conversation has over {MAX_MESSAGES} messages. Shorten it."
            raise RequestError(message, param="input")
        return messages
