"""This module gives errors the shape and the words of Anthropic's API."""

from collections.abc import Iterator
from contextlib import contextmanager

from ntx_gds.protocol.errors import ContextOverflowError, RequestError
from ntx_gds.protocol.request import Json

_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}

# The code below the adapters gives fields the names that they have in chat completions.
FIELD_NAMES = {
    "response_format": "output_config.format",
    "max_completion_tokens": "max_tokens",
    "reasoning_effort": "thinking",
    "reasoning_budget": "thinking.budget_tokens",
    "parallel_tool_calls": "disable_parallel_tool_use",
}


def error_body(error: RequestError) -> Json:
    """Returns the body of an error response, which is also the `error` event of a stream."""
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = _TYPE_BY_STATUS.get(error.status, default_type)
    return {"type": "error", "error": {"type": error_type, "message": error.message}}


@contextmanager
def rewording_errors() -> Iterator[None]:
    """Rewords the errors of the shared code for this API's clients."""
    try:
        yield
    except ContextOverflowError as error:
        raise RequestError(_overflow_message(error), param=error.param, code=error.code) from None
    except RequestError as error:
        raise error.with_field_names(FIELD_NAMES) from None


def _overflow_message(error: ContextOverflowError) -> str:
    """Clients compact their chat on seeing the first sentence. Claude Code reads its numbers."""
    message = f"prompt is too long: {error.num_tokens} tokens > {error.context - 1} maximum."
    if not error.is_exact:
        message += " It was counted only so far."
    return f"{message} {error.remedy}"
