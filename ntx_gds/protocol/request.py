"""The neutral request says what a client wants, in the terms of no particular API.

Each adapter validates its own API's body and builds these objects. They keep nothing that differs
between APIs, so that one conversation gives the same tokens through each.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 8192
MAX_TOOLS = 256

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """Says how the answers to a prompt are sampled, and where they end.

    A None leaves the choice to the server's defaults.
    """

    sampling: Mapping[str, Any] = field(default_factory=dict)  # These are `SamplerConfig` fields.
    n: int = 1
    max_tokens: int | None = None
    stops: Sequence[str] | None = None
    ignore_eos: bool = False
    top_logprobs: int = 0
    score_prompt: bool = False  # The prompt's tokens get log-probabilities too.
    json_schema: Json | None = None
    grammar: str | None = None  # This is GBNF.

    @property
    def constrains_answer(self) -> bool:
        """Tells whether the answer's text must follow a JSON schema or a grammar."""
        return self.json_schema is not None or self.grammar is not None


@dataclass(frozen=True, kw_only=True)
class PastCall:
    """Holds a tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    name: str
    arguments: Json


@dataclass(frozen=True, kw_only=True)
class Message:
    """Holds one message. An assistant's whole turn is one, with its reasoning and its calls."""

    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str = ""
    tool_calls: Sequence[PastCall] = ()
    tool_call_id: str | None = None  # A tool's result answers the call with this id.


@dataclass(frozen=True, kw_only=True)
class Function:
    """Describes a tool that the model may call. `parameters` is a JSON schema."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    is_deferred: bool = False  # It may be called, but the template does not list it.

    def describe(self) -> str:
        """Returns the definition as a line of JSON, which is how a search shows a deferred tool."""
        definition = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return json.dumps(definition, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    """Says whether the answer may or must call tools, and which."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # None allows all of the request's tools.
    parallel: bool = True  # The answer may make several calls.


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """Asks for the assistant's next turn in a conversation.

    Attributes:
        continues: The last message is the assistant's, and the answer goes on from its end.
        reasoning_effort: This is a level such as `low`, or `none` to turn reasoning off, or `auto`
            to turn it on at the template's own level.
        reasoning_budget: The reasoning is closed once it has so many tokens.
    """

    messages: Sequence[Message]
    options: AnswerOptions = field(default_factory=AnswerOptions)
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = ToolChoice()
    continues: bool = False
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def offers_tools(self) -> bool:
        """Tells whether the model is shown any tools."""
        return bool(self.tools) and self.tool_choice.mode != "none"
