"""Who may use the worker's HTTP API."""

import hmac
import ipaddress
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import BasicAuth, web

from stream_app.config.settings import Settings
from stream_app.worker.http_server import HttpError


class AccessControl:
    """With a token in `settings`, a request must carry it. Without one, it must be addressed to a loopback listener."""

    def __init__(self, settings: Settings) -> None:
        self._token = (settings.token or "").encode()
        self._listens_on_loopback = _is_loopback(str(settings.http))

    @property
    def denies_all(self) -> bool:
        return not self._token and not self._listens_on_loopback

    def is_authorized(self, request: web.BaseRequest) -> bool:
        if not self._token:  # the Host header reveals DNS rebinding
            return self._listens_on_loopback and _is_loopback(request.host)
        header = request.headers.get("Authorization", "")
        scheme, _, credentials = header.partition(" ")
        if scheme.lower() == "basic":  # a browser prompts for a password
            with suppress(ValueError):
                credentials = BasicAuth.decode(header, "utf-8").password
        return hmac.compare_digest(credentials.strip().encode(errors="replace"), self._token)

    def check_request(self, request: web.BaseRequest) -> None:
        """Raise HttpError if `request` is unauthorized, or is a cross-origin POST."""
        origin = request.headers.get("Origin")
        if origin and request.method == "POST" and origin.partition("://")[2] != request.host:
            raise HttpError(403, "Cross-origin requests are refused.")
        if self.is_authorized(request):
            return
        if not self._token:
            raise HttpError(403, "Set JUGGLER_TOKEN to serve this beyond loopback.")
        message = "Send the token as `Authorization: Bearer TOKEN`, or as a browser's password."
        raise HttpError(401, message, {"WWW-Authenticate": 'Basic realm="Juggler", charset="UTF-8"'})


@lru_cache(16)
def _is_loopback(authority: str) -> bool:
    """Return whether `authority`, a host with an optional port, names the loopback interface."""
    try:
        host = urlsplit(f"//{authority}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
