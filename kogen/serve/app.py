"""The routes."""

from __future__ import annotations

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route

from kogen.serve import playground
from kogen.serve.backend import Backend
from kogen.serve.completions import ENDPOINTS, Completions
from kogen.serve.guard import Guard
from kogen.serve.metrics import CONTENT_TYPE, Metrics
from kogen.serve.refusals import ApiError
from kogen.serve.settings import ServerSettings


def create_app(backend: Backend, settings: ServerSettings, places: int) -> FastAPI:
    """Up to `places` requests run or wait."""
    about, metrics = backend.about, Metrics()
    completions = Completions(backend, settings, metrics, places)
    card = {"id": completions.name, "object": "model", "created": int(time.time()), "owned_by": "kogen"}
    card |= {"max_model_len": about.context, "device": about.device}

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.completions = completions
    app.add_middleware(Guard, settings=settings, metrics=metrics)
    app.router.routes += [Route(path, completions, methods=["POST"]) for path in ENDPOINTS]
    app.router.routes += [Route(path, playground.page_file) for path in playground.FILES]

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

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
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        known = f"POST {', POST '.join(ENDPOINTS)} and GET /v1/models"
        message = f"{request.method} {request.scope['path'][:100]} is not served here; the API is {known}"
        response = ApiError(message, code="unknown_url", status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    return app
