"""Errors as OpenAI's clients read them."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from kogen.errors import KogenError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_log = logging.getLogger("kogen")


@dataclass(eq=False)
class ApiError(KogenError):
    """`param` names the field of the request that is at fault."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.message, self.param, self.code, self.status)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, _HEADERS.get(self.status), "application/json")


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, param, "unsupported_parameter")


def refusal_for(cause: Exception) -> ApiError:
    """Any other error is the server's own fault, and is logged."""
    if isinstance(cause, ApiError):
        return cause
    _log.error("a request failed: %r", cause, exc_info=cause)
    return ApiError("the server failed; see its log", status=500)


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", code="shutting_down", status=503)
