"""Reads a request's JSON, within limits on its size, its depth and the time that it takes to come."""

from __future__ import annotations

import asyncio
import codecs
from itertools import chain, islice
from typing import Any

import pydantic_core
from starlette.requests import Request

from kogen.serve.refusals import ApiError

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000  # An empty array or object takes 3 bytes to send, and over 20 times as many to keep.
_CONTAINERS = (dict, list)
_ARRIVAL_S = 30.0


async def read_body(request: Request, max_bytes: int) -> dict[str, Any]:
    # A page of another site can send the types of a form unasked, but not this one.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("send the request with `Content-Type: application/json`", status=415)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("compressed requests are not supported; send plain JSON", status=415)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(_ARRIVAL_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise _too_large(max_bytes)
    except TimeoutError:
        raise ApiError(f"the request's body did not arrive within {_ARRIVAL_S:.0f} s", status=408) from None
    return parse_object(bytes(body).removeprefix(codecs.BOM_UTF8), "the request")


def parse_object(text: str | bytes, what: str, param: str | None = None) -> dict[str, Any]:
    try:
        data = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as cause:
        if "recursion limit" in str(cause):
            raise _too_deep(what, param) from None
        raise ApiError(f"{what} is not valid JSON: {cause}", param) from None
    if not isinstance(data, dict):
        raise ApiError(f"{what} must be a JSON object", param)
    if check_containers(data, what, param) > MAX_DEPTH:
        raise _too_deep(what, param)
    return data


def check_containers(data: dict[str, Any], what: str, param: str | None) -> int:
    """Refuses too many arrays and objects. Returns how deeply they nest."""
    level: list[Any] = [data]
    count = depth = 0
    while level:
        count, depth = count + len(level), depth + 1
        if count > MAX_CONTAINERS:
            message = f"{what} has more than the limit of {MAX_CONTAINERS:,} arrays and objects; send fewer"
            raise ApiError(message, param)
        inside = chain.from_iterable(found.values() if type(found) is dict else found for found in level)
        level = list(islice((item for item in inside if type(item) in _CONTAINERS), MAX_CONTAINERS))
    return depth


def _too_deep(what: str, param: str | None) -> ApiError:
    return ApiError(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels", param)


def _too_large(max_bytes: int) -> ApiError:
    message = f"the request is larger than the limit of {max_bytes:,} bytes; shorten it, or raise --max-request-bytes"
    return ApiError(message, code="request_too_large", status=413)
