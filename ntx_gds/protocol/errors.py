"""This module defines the error that fails one request, with its body in OpenAI's shape."""

from typing import Any

from ntx_gds.errors import NtxError

_TYPE_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}


class RequestError(NtxError):
    """Fails one request with an HTTP status. `param` names the request's field at fault."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        """Returns the JSON body of the error response."""
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = _TYPE_BY_STATUS.get(self.status, default_type)
        message = str(self).encode(errors="replace").decode()  # A file's name may not be UTF-8.
        error = {"message": message, "type": error_type, "param": self.param, "code": self.code}
        return {"error": error}


def unsupported_error(name: str, remedy: str, *, where: str = "") -> RequestError:
    """Returns the error for a field. `where` qualifies the message, and starts with a space."""
    message = f"{name} is not supported{where}. {remedy}"
    return RequestError(message, param=name, code="unsupported_parameter")
