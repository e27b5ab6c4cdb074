"""Who may use the server: holders of the key or, without one, any program but a browser showing a foreign page."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from ntx_gds.protocol.errors import RequestError


class Access:
    def __init__(self, key: str | None, host: str, on_loopback: bool) -> None:
        self._digest = None if key is None else _digest(key)
        self._host, self._on_loopback = host.lower(), on_loopback

    def check(self, method: str, headers: Mapping[str, str]) -> None:
        if self._digest:
            _check_key(self._digest, headers.get("authorization", ""))
            return
        # A page can point its own DNS name at this machine, and is then same-origin. It cannot change Host.
        if self._on_loopback and not self._is_our_name(headers.get("host", "localhost")):
            message = "Without a key, this server answers only to localhost or an IP address. Use one, or --api-key."
            raise RequestError(message, status=403, code="host_not_allowed")
        # A browser sends this type to another origin only after a preflight, which is never granted.
        if (
            method == "POST"
            and headers.get("content-type", "").partition(";")[0].strip().lower()
            != "application/json"
        ):
            raise RequestError(
                "The body must be JSON. Send the header Content-Type: application/json.", status=415
            )

    def _is_our_name(self, header: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return name in ("localhost", self._host) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _check_key(digest: bytes, header: str) -> None:
    scheme, _, given = header.partition(" ")
    if not hmac.compare_digest(_digest(given.strip()), digest) or scheme.lower() != "bearer":
        message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
        raise RequestError(message, status=401, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Digests have one length, so the comparison's time does not tell the key's."""
    return hashlib.sha256(key.encode()).digest()
