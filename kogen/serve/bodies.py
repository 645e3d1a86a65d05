"""Reads a request's JSON, within limits on its size, its depth and the time that it takes to come."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pydantic_core
from starlette.requests import Request

from kogen.io.documents import nests_deeper
from kogen.serve.refusals import ApiError
from kogen.serve.workers import Workers

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000  # An empty array or object takes 3 bytes to send, and over 20 times as many to keep.
_ARRIVAL_S = 30.0
_SMALL_BYTES = 16 << 10  # Up to this, handing a body to a thread costs about as much as parsing it.

Read = TypeVar("Read")


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    data: bytearray = field(default_factory=bytearray)
    refusal: ApiError | None = None


class Bodies:
    """Those that are arriving or being parsed. If they pass `count` of the largest, the oldest upload is refused."""

    def __init__(self, max_bytes: int, count: int) -> None:
        self._max_bytes, self._budget, self.held_bytes = max_bytes, count * max_bytes, 0
        self._arriving: dict[_Upload, None] = {}  # The oldest is first.
        self._parsing = Workers(1, "kogen-bodies")

    async def read(self, request: Request, validate: Callable[[dict[str, Any], int], Read]) -> Read:
        """`validate` gets the JSON and its size. For all but a small body it runs on another thread."""
        self._check_headers(request)
        upload = _Upload(asyncio.timeout(_ARRIVAL_S))

        def parse() -> Read:
            data = bytes(upload.data).removeprefix(codecs.BOM_UTF8)
            return validate(parse_object(data, "the request"), len(data))

        try:
            await self._receive(request, upload)
            if len(upload.data) <= _SMALL_BYTES:
                return parse()
            return await self._parsing.run(len(upload.data), parse)
        finally:
            self._free(upload)

    def refuse_all(self, refusal: Callable[[], ApiError]) -> None:
        for upload in list(self._arriving):
            self._refuse(upload, refusal())

    def _check_headers(self, request: Request) -> None:
        # A page of another site can send the types of a form unasked, but not this one.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("send the request with `Content-Type: application/json`", status=415)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError("compressed requests are not supported; send plain JSON", status=415)
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise _too_large(self._max_bytes)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        self._arriving[upload] = None
        try:
            async with upload.deadline:
                async for chunk in request.stream():
                    if len(upload.data) + len(chunk) > self._max_bytes:
                        raise _too_large(self._max_bytes)
                    upload.data += chunk
                    self.held_bytes += len(chunk)
                    while self.held_bytes > self._budget and not upload.refusal:
                        self._refuse(next(other for other in self._arriving if other.data), _crowded(self._budget))
                    if upload.refusal:
                        raise upload.refusal
        except TimeoutError:
            late = ApiError(f"the request's body did not arrive within {_ARRIVAL_S:.0f} s", status=408)
            raise upload.refusal or late from None
        finally:
            self._arriving.pop(upload, None)

    def _refuse(self, upload: _Upload, refusal: ApiError) -> None:
        upload.refusal = refusal
        del self._arriving[upload]
        self._free(upload)
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)

    def _free(self, upload: _Upload) -> None:
        self.held_bytes -= len(upload.data)
        upload.data = bytearray()


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    check_containers(text, what, None)
    try:
        data = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as cause:
        if "recursion limit" in str(cause):
            raise _too_deep(what) from None
        raise ApiError(f"{what} is not valid JSON: {cause}") from None
    if not isinstance(data, dict):
        raise ApiError(f"{what} must be a JSON object")
    if nests_deeper(data, MAX_DEPTH):
        raise _too_deep(what)
    return data


def check_containers(text: str | bytes, what: str, param: str | None) -> None:
    """Counts the brackets outside strings. Parsing too many would hold Python's lock for most of a second."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if data.count(b"[") + data.count(b"{") <= MAX_CONTAINERS:
        return
    outside = b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    if (count := outside.count(b"[") + outside.count(b"{")) > MAX_CONTAINERS:
        message = f"{what} has {count:,} arrays and objects, more than the limit of {MAX_CONTAINERS:,}; send fewer"
        raise ApiError(message, param)


def _too_deep(what: str) -> ApiError:
    return ApiError(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels")


def _too_large(max_bytes: int) -> ApiError:
    message = f"the request is larger than the limit of {max_bytes:,} bytes; shorten it, or raise --max-request-bytes"
    return ApiError(message, code="request_too_large", status=413)


def _crowded(budget: int) -> ApiError:
    message = f"the bodies that are arriving pass the limit of {budget:,} bytes, and this is the oldest; send it again"
    return ApiError(message, status=408)
