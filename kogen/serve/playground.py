"""Serves the chat page."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from kogen.resources import TEMPLATES

_SCRIPTS = ("playground", *(f"playground-{part}" for part in ("api", "inline", "markdown", "meter", "store", "turns")))
FILES = {
    "/": ("playground.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def page_file(request: Request) -> Response:
    name, kind = FILES[request.scope["path"]]
    return Response((TEMPLATES / "pages" / name).read_bytes(), headers=_HEADERS, media_type=kind)
