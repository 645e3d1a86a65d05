"""Decides who may use the server."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import itertools
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kogen.serve.apis.endpoints import ENDPOINTS
from kogen.serve.metrics import Metrics
from kogen.serve.playground import FILES
from kogen.serve.refusals import ApiError
from kogen.serve.settings import ServerSettings

_OPEN = {"/health", *FILES}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


class Guard:
    """With keys, all but the playground's files and /health need one.

    Without one, the danger is a web page in the browser of someone who can reach the server. It gives itself away by
    its Origin or, if it has pointed its own name at the server's address, by the Host.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._keys = [_digest(key) for key in settings.api_keys]
        self._names = {"localhost", *(name.lower() for name in settings.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["state"]["key"] = key = self._key_number(headers)
        refusal = self._refusal(scope["path"], headers, key)
        if refusal and scope["path"] in ENDPOINTS:
            self._metrics.requests.labels(scope["path"], refusal.status).inc()
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _key_number(self, headers: Headers) -> int:
        """Which key the request has, counting from 1; or 0."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        sent = [given.strip()] if scheme.lower() == "bearer" else []
        sent += headers.getlist("x-api-key")[:1]
        pairs = itertools.product(map(_digest, sent), enumerate(self._keys, 1))
        matches = [number for digest, (number, key) in pairs if hmac.compare_digest(digest, key)]
        return matches[0] if matches else 0

    def _refusal(self, path: str, headers: Headers, key: int) -> ApiError | None:
        if self._keys:
            if key or path in _OPEN:
                return None
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`"
            return ApiError(message, code="invalid_api_key", status=401)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._knows(host):
            message = f"this server does not answer to {host[:100]!r}; use its address, --allow-host or an API key"
            return ApiError(message, code="host_not_allowed", status=403)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return ApiError("pages of other origins may not use this server", code="origin_not_allowed", status=403)
        return None

    def _knows(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host)):
            return False
        try:
            ipaddress.ip_address(match[1] or match[2])
        except ValueError:
            return match[2] in self._names
        return True


def _digest(key: str) -> bytes:
    """Digests are all of one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()
