"""The server's routes."""

import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vkq.checkpoints import Tokenizer
from vkq.engine import Engine
from vkq.server.access import authorize
from vkq.server.completions import Completions
from vkq.server.errors import ApiError, json_response
from vkq.server.metrics import Metrics
from vkq.server.settings import Settings
from vkq.server.worker import Worker


def build_app(
    engine: Engine, tokenizer: Tokenizer, worker: Worker, settings: Settings
) -> Starlette:
    metrics = Metrics(worker, engine.scheduler)
    completions = Completions(engine, tokenizer, worker, metrics, settings)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "vkq"}
    card["max_model_len"] = engine.context

    async def models(http: Request) -> Response:
        authorize(http, settings)
        return json_response({"object": "list", "data": [card]})

    async def model(http: Request) -> Response:
        authorize(http, settings)
        if http.path_params["name"] != settings.name:
            raise ApiError(404, f"the model here is {settings.name}", "model", "model_not_found")
        return json_response(card)

    async def health(http: Request) -> Response:
        return worker.failure.response() if worker.failure else json_response({"status": "ok"})

    async def report(http: Request) -> Response:
        authorize(http, settings)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/chat/completions", completions, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", report),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
    )
    app = Starlette(
        routes=routes,
        middleware=[cors] if settings.origins else [],
        exception_handlers={ApiError: _refuse, HTTPException: _refuse},
    )
    app.router.redirect_slashes = False  # behind a balancer, it would name the wrong host
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"{error.detail}: {http.method} {http.scope['path']}. This server takes "
            "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        )
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response()
