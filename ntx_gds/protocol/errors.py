"""A request's failure, in OpenAI's shape."""

from typing import Any

from ntx_gds.errors import NtxError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class RequestError(NtxError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        message = str(self).encode(errors="replace").decode()  # a file's name may not be UTF-8
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
