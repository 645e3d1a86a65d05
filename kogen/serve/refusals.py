"""Errors as OpenAI's and Anthropic's clients read them."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from kogen.errors import KogenError
from kogen.grammar.constraints import GrammarError

MESSAGE_CHARACTERS = 600  # Of an error that quotes the request.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_ANTHROPIC_PATHS = "/v1/messages"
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

    def openai_body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}

    def response(self, path: str) -> Response:
        """In the shape of the API that `path` belongs to."""
        body = self.anthropic_body() if path.startswith(_ANTHROPIC_PATHS) else self.openai_body()
        return Response(json.dumps(body), self.status, _HEADERS.get(self.status), "application/json")


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, param, "unsupported_parameter")


def context_exceeded(tokens: str, context: int, param: str | None) -> ApiError:
    """Agents shorten their conversation when they find the code, Anthropic's first words, or OpenAI's sentence."""
    message = (
        f"prompt is too long: {tokens} tokens > {context - 1} maximum. This model's maximum context length is "
        f"{context} tokens, which must leave room for a reply; shorten the prompt, or raise --context"
    )
    return ApiError(message, param, "context_length_exceeded")


def refusal_for(cause: Exception) -> ApiError:
    """Any other error is the server's own fault, and is logged."""
    if isinstance(cause, ApiError):
        return cause
    if isinstance(cause, GrammarError):
        return ApiError(str(cause)[:MESSAGE_CHARACTERS], cause.where)
    _log.error("a request failed: %r", cause, exc_info=cause)
    return ApiError("the server failed; see its log", status=500)


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", code="shutting_down", status=503)
