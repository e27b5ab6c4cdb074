"""Request defaults fill in whatever a request leaves out, field by field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ntx_gds.chat.reasoning import REASONING_VARIABLES
from ntx_gds.protocol.request import AnswerOptions, ChatRequest, Json, Message
from ntx_gds.sampling.sampler_config import SamplingValues

_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class RequestDefaults:
    """Holds a command's options. Each applies to the requests that do not set their own."""

    sampling: SamplingValues = field(default_factory=dict)
    max_tokens: int | None = None
    stops: Sequence[str] | None = None
    json_schema: Json | None = None

    # These apply only to chats.
    system: str | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    def fill_options(self, options: AnswerOptions) -> AnswerOptions:
        """Returns a copy of the options, with the defaults filled in."""
        json_schema = options.json_schema
        only_scores = options.max_tokens == 0
        if json_schema is None and options.grammar is None and not only_scores:
            json_schema = self.json_schema
        return replace(
            options,
            sampling={**self.sampling, **options.sampling},
            max_tokens=_own_or_default(options.max_tokens, self.max_tokens),
            stops=_own_or_default(options.stops, self.stops),
            json_schema=json_schema,
        )

    def fill_chat(self, request: ChatRequest) -> ChatRequest:
        """Returns a copy of a chat request, with the defaults filled in."""
        messages = request.messages
        if self.system is not None and not any(message.role == "system" for message in messages):
            messages = [Message(role="system", content=self.system), *messages]

        # A request that says how much to reason wins, in whichever way it and the defaults say so.
        effort = request.reasoning_effort
        variables = dict(self.template_variables)
        if effort is None and REASONING_VARIABLES.keys().isdisjoint(request.template_variables):
            effort = self.reasoning_effort
        else:
            for name in REASONING_VARIABLES:
                variables.pop(name, None)

        return replace(
            request,
            messages=messages,
            options=self.fill_options(request.options),
            reasoning_effort=effort,
            reasoning_budget=_own_or_default(request.reasoning_budget, self.reasoning_budget),
            template_variables={**variables, **request.template_variables},
        )


def _own_or_default(own: _Value | None, default: _Value | None) -> _Value | None:
    return default if own is None else own
