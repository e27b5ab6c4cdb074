"""This module defines the error that fails one request, with its body in OpenAI's shape."""

import re
from collections.abc import Mapping
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.context_limit import PromptTooLongError

_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}
_FIELD_IN_TEXT = re.compile(r"(?<![\w.'])[a-z]+_\w+")  # A quoted name is the client's own.


class RequestError(NtxError):
    """Fails one request with an HTTP status. `param` names the request's field at fault."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def message(self) -> str:
        """Gives the message as valid Unicode, since a file's name in it may not be UTF-8."""
        return str(self).encode(errors="replace").decode()

    def with_field_names(self, own_names: Mapping[str, str]) -> "RequestError":
        """Returns a copy that names fields as another API does. The shared code uses OpenAI's.

        In the message, only a name with an underscore is replaced. Any other may be a plain word.
        """
        message = _FIELD_IN_TEXT.sub(lambda match: own_names.get(match[0], match[0]), str(self))
        param = own_names.get(self.param or "", self.param)
        return RequestError(message, self.status, param, self.code)

    def body(self) -> dict[str, Any]:
        """Returns the JSON body of the error response."""
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = _TYPE_BY_STATUS.get(self.status, default_type)
        fields = {"type": error_type, "param": self.param, "code": self.code}
        return {"error": {"message": self.message, **fields}}


class ContextOverflowError(RequestError):
    """Refuses a prompt that leaves no room for an answer. An adapter may reword it.

    Attributes:
        num_tokens: This is the prompt's length, or a lower bound on it unless `is_exact`.
        remedy: These are whole sentences, which give the -c that would do if there is one.
    """

    def __init__(self, cause: PromptTooLongError, context: int, param: str) -> None:
        self.num_tokens = cause.num_tokens
        self.is_exact = cause.is_exact
        self.context = context
        remedy = "Shorten the prompt, or start ntx-gds with a larger -c."
        self.remedy = f"{remedy} {cause.advice}".rstrip()
        # Clients, litellm among them, compact their chat when they see the second sentence.
        message = (
            f"The prompt has {cause.length} tokens, which leaves no room for an answer. "
            f"This model's maximum context length is {context} tokens. {self.remedy}"
        )
        super().__init__(message, param=param, code="context_length_exceeded")


def unsupported_error(name: str, remedy: str, *, where: str = "") -> RequestError:
    """Returns the error for a field. `where` qualifies the message, and starts with a space."""
    message = f"{name} is not supported{where}. {remedy}"
    return RequestError(message, param=name, code="unsupported_parameter")


def refuse_fields(body: object, remedies: Mapping[str, str], *, where: str = "") -> None:
    """Raises for the first field in `remedies` that a body sets to anything but an empty value."""
    if not isinstance(body, dict):  # Validation refuses it later.
        return
    for name, remedy in remedies.items():
        if body.get(name):
            raise unsupported_error(name, remedy, where=where)
