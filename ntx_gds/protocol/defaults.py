"""Request defaults fill in whatever a request leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ntx_gds.protocol.request import AnswerOptions, ChatRequest


@dataclass(frozen=True, kw_only=True)
class RequestDefaults:
    """Holds a command's options. Each applies to the requests that do not set their own."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # These are `SamplerConfig` fields.

    def fill_options(self, options: AnswerOptions) -> AnswerOptions:
        """Returns a copy of the options, with the defaults filled in."""
        return replace(options, sampling={**self.sampling, **options.sampling})

    def fill_chat(self, request: ChatRequest) -> ChatRequest:
        """Returns a copy of a chat request, with the defaults filled in."""
        return replace(request, options=self.fill_options(request.options))
