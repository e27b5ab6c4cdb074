"""These pydantic models validate a request to /v1/messages, and make it neutral."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ntx_gds.protocol.anthropic.blocks import Content
from ntx_gds.protocol.anthropic.messages import MessageFields, to_messages
from ntx_gds.protocol.anthropic.tools import AnyTool, ToolChoiceFields, to_functions
from ntx_gds.protocol.errors import RequestError, unsupported_error
from ntx_gds.protocol.openai.chat_extensions import CommonExtensions
from ntx_gds.protocol.request import MAX_MESSAGES, MAX_TOOLS, AnswerOptions, ChatRequest, Message
from ntx_gds.protocol.validation.fields import Fields, Items, JsonSchema
from ntx_gds.protocol.validation.sampling_fields import SamplingFields, Stops


class Thinking(Fields):
    """Holds `thinking`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Fields):
    """Holds the JSON schema that the answer must follow."""

    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Fields):
    """Holds `output_config`."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Thread(Fields):
    """Holds `thread`, which asks the server to keep the conversation."""

    type: str


class MessagesBody(SamplingFields, CommonExtensions):
    """Holds a request to /v1/messages or to /v1/messages/count_tokens."""

    messages: Annotated[Items[MessageFields], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only fills the prefix cache.
    system: Content = []
    tools: Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceFields = ToolChoiceFields(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # This is the older name of `output_config.format`.
    stop_sequences: Stops | None = None
    stream: bool = False

    # These are read only to be refused.
    thread: Thread | None = None
    compaction: Any = None

    def answer_options(self) -> AnswerOptions:
        options = super().answer_options()
        if self.stop_sequences is not None:
            options = replace(options, stops=[stop for stop in self.stop_sequences if stop])
        output_format = self.output_config.format or self.output_format
        if output_format:
            options = replace(options, json_schema=output_format.definition)
        return options

    def max_reasoning_tokens(self) -> int | None:
        if self.thinking and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return super().max_reasoning_tokens()

    def to_request(self) -> ChatRequest:
        """Returns the neutral request."""
        self._refuse_unsupported_fields()
        tools = to_functions(self.tools)
        messages = to_messages(self.system, self.messages, tools)
        if messages and _is_empty_prefill(messages[-1]):  # This asks for a new turn.
            messages.pop()
        if not messages:
            raise RequestError("messages has no content. Add a user's message.", param="messages")
        return ChatRequest(
            messages=messages,
            options=self.answer_options(),
            tools=tools,
            tool_choice=self.tool_choice.to_tool_choice(),
            continues=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            reasoning_effort=self._reasoning_effort(),
            reasoning_budget=self.max_reasoning_tokens(),
            template_variables=self.chat_template_kwargs,
        )

    def _reasoning_effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "auto"

    def _refuse_unsupported_fields(self) -> None:
        """To ignore one of these would give an answer that the client takes for something else."""
        if self.thread and self.thread.type != "create":
            raise unsupported_error("thread", "Remove it, and send the whole conversation.")
        if self.compaction is not None:
            raise unsupported_error("compaction", "Remove it, and ask for a summary in a message.")


def _is_empty_prefill(message: Message) -> bool:
    is_empty = not (message.content or message.reasoning or message.tool_calls)
    return message.role == "assistant" and is_empty
