"""The routes."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route

from kogen.serve import playground
from kogen.serve.apis.endpoints import ENDPOINTS
from kogen.serve.backend import About, Backend
from kogen.serve.completions import Completions
from kogen.serve.guard import Guard
from kogen.serve.metrics import CONTENT_TYPE, Metrics
from kogen.serve.refusals import ApiError
from kogen.serve.settings import ServerSettings


def create_app(backend: Backend, settings: ServerSettings, places: int) -> FastAPI:
    """Up to `places` requests run or wait."""
    about, metrics = backend.about, Metrics()
    completions = Completions(backend, settings, metrics, places)
    card = _card(completions.name, about)

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.completions = completions
    app.add_middleware(Guard, settings=settings, metrics=metrics)
    app.router.routes += [Route(path, completions, methods=["POST"]) for path in ENDPOINTS]
    app.router.routes += [Route(path, playground.page_file) for path in playground.FILES]

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        completions.check_model(name)
        return card

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        found = await backend.health()
        status = "ok" if found.ready >= about.replicas else "degraded" if found.ready else "failed"
        if status == "ok" and completions.full:
            status = "busy"
        body = {"status": status, "replicas": about.replicas, "ready": found.ready, "error": found.error}
        return JSONResponse(body, 200 if found.ready else 503)

    @app.get("/metrics")
    async def report() -> Response:
        return Response(metrics.report(await backend.health()), media_type=CONTENT_TYPE)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        known = f"POST {', POST '.join(ENDPOINTS)} and GET /v1/models"
        message = f"{request.method} {request.scope['path'][:100]} is not served here; the API is {known}"
        response = ApiError(message, code="unknown_url", status=error.status_code).response(request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    return app


def _card(name: str, about: About) -> dict[str, Any]:
    """The model, with the fields of both OpenAI and Anthropic."""
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": name,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "kogen",
        "type": "model",
        "created_at": now.isoformat(),
        "display_name": name,
        "lifecycle": "active",
        "max_model_len": about.context,
        "device": about.device,
    }
