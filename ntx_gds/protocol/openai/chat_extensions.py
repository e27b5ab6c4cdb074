"""These pydantic fields are those that vLLM and llama-server add to OpenAI's APIs for chats."""

from typing import Annotated

from pydantic import AliasChoices, Field

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.validation.fields import Fields

_NO_BUDGET = -1
# The second and third names are llama-server's, and the last is vLLM's.
_BUDGET_NAMES = AliasChoices(
    "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
)
_Budget = Annotated[int, Field(ge=_NO_BUDGET, validation_alias=_BUDGET_NAMES)]


class CommonExtensions(Fields):
    """Holds the added fields that /v1/messages has too."""

    reasoning_budget: _Budget = _NO_BUDGET
    chat_template_kwargs: Json = {}

    def max_reasoning_tokens(self) -> int | None:
        """Returns the budget, or None if the request leaves it to the server."""
        return None if self.reasoning_budget == _NO_BUDGET else self.reasoning_budget


class ChatExtensions(CommonExtensions):
    """Holds the added fields of /v1/chat/completions and /v1/responses."""

    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def continues(self) -> bool:
        """Tells whether the answer continues the last message. The two fields must agree."""
        if self.add_generation_prompt == self.continue_final_message:
            raise RequestError(
                "add_generation_prompt must be the opposite of continue_final_message: the answer "
                "either opens a new turn or continues the last message. Change one of them.",
                param="add_generation_prompt",
            )
        return self.continue_final_message
