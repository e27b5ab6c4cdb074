"""This module lets the pages of chosen origins call the server from a browser."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ntx_gds.errors import NtxError

ANY_ORIGIN = "*"

_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_origin(given: str) -> str:
    """Returns the value of --cors-origin in the form that a browser sends, or raises an error."""
    if given == ANY_ORIGIN:
        return given
    error = NtxError(
        f"--cors-origin {given!r:.100} is not an origin. Give a scheme, a host and any port, "
        "such as http://localhost:3000, and repeat the option for each further origin."
    )
    try:
        parts = urlsplit(given.lower())
        port = parts.port
    except ValueError:
        raise error from None
    has_only_a_host = parts.path in ("", "/") and not parts.query and not parts.fragment
    is_plain_host = given.isascii() and not set(parts.netloc) & set("*@, ")
    if not (parts.scheme and parts.hostname and has_only_a_host and is_plain_host):
        raise error

    origin = f"{parts.scheme}://{parts.netloc}"
    if port == _DEFAULT_PORTS.get(parts.scheme):
        return origin.removesuffix(f":{port}")
    return origin


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Returns an app that grants preflights to these origins. With none, it is `app` itself."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )
