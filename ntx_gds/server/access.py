"""This module decides who may use the server.

With an API key, only its holders may. Without one, any program may, except a browser that is
showing another site's page.
"""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from ntx_gds.protocol.errors import RequestError


class AccessGuard:
    """Checks the headers of each request. `host` is the name that the server was told to bind."""

    def __init__(self, api_key: str | None, host: str, *, on_loopback: bool) -> None:
        self._key_digest = None if api_key is None else _digest(api_key)
        self._host = host.lower()
        self._on_loopback = on_loopback

    def check(self, method: str, headers: Mapping[str, str]) -> None:
        """Raises a RequestError unless the request may go on."""
        if self._key_digest:
            _check_api_key(self._key_digest, headers)
            return
        if self._on_loopback:
            self._check_host(headers.get("host", "localhost"))
        if method == "POST":
            _check_content_type(headers.get("content-type", ""))

    def _check_host(self, header: str) -> None:
        """Guards against DNS rebinding.

        A page can point its own DNS name at this machine, and is then same-origin. But it cannot
        change the Host header.
        """
        if not self._is_allowed_host(header):
            raise RequestError(
                "Without a key, this server answers only to localhost or an IP address. "
                "Use one, or --api-key.",
                status=403,
                code="host_not_allowed",
            )

    def _is_allowed_host(self, header: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if name not in ("localhost", self._host):
                ipaddress.ip_address(name)  # This raises for anything but an IP address.
        except ValueError:
            return False
        return True


def _check_content_type(header: str) -> None:
    """Guards against cross-origin posts.

    A browser sends JSON to another origin only after a CORS preflight, which is granted only to
    the origins that --cors-origin names.
    """
    media_type = header.partition(";")[0].strip().lower()
    if media_type != "application/json":
        message = "The body must be JSON. Send the header Content-Type: application/json."
        raise RequestError(message, status=415)


def _check_api_key(key_digest: bytes, headers: Mapping[str, str]) -> None:
    """Accepts the key as OpenAI's clients send it, or as Anthropic's do. Some send both headers."""
    given_keys = [headers.get("x-api-key", "")]
    scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        given_keys.append(bearer_token)
    if not any(hmac.compare_digest(_digest(key.strip()), key_digest) for key in given_keys):
        message = (
            "The API key is missing or wrong. "
            "Send the header Authorization: Bearer KEY, or X-Api-Key: KEY."
        )
        raise RequestError(message, status=401, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Hashes a key. Digests have one length, so a comparison's time does not reveal the key's."""
    return hashlib.sha256(key.encode()).digest()
