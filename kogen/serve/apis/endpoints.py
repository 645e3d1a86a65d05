"""Which request each path takes."""

from __future__ import annotations

from kogen.serve.apis.chat import ChatCompletion
from kogen.serve.apis.messages import CountTokens, CreateMessage
from kogen.serve.apis.request import ApiRequest
from kogen.serve.apis.responses import CreateResponse
from kogen.serve.apis.text import TextCompletion

ENDPOINTS: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": CreateResponse,
    "/v1/messages": CreateMessage,
    "/v1/messages/count_tokens": CountTokens,
}
