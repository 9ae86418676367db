"""The server's routes."""

import time
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from vkq.checkpoints import Tokenizer
from vkq.engine import Engine
from vkq.server.access import Workshop, authorize, read_body
from vkq.server.completions import Completions
from vkq.server.errors import ApiError, json_response
from vkq.server.metrics import Metrics
from vkq.server.preparation import Preparer
from vkq.server.protocols import BODIES
from vkq.server.settings import Settings
from vkq.server.tokenizing import Tokenizing
from vkq.server.worker import Worker


def build_app(
    engine: Engine, tokenizer: Tokenizer, worker: Worker, settings: Settings
) -> Starlette:
    metrics = Metrics(worker, engine.scheduler)
    preparer, workshop = Preparer(engine, tokenizer, settings), Workshop()
    completions = Completions(preparer, workshop, worker, engine.scheduler.width, metrics, settings)
    tokenizing = Tokenizing(engine, tokenizer, preparer)

    def posted(path: str, work: Callable[[bytes], object]) -> Route:
        async def answer(http: Request) -> Response:
            authorize(http, settings)
            body = await read_body(http, settings)
            return await workshop.run(lambda body: json_response(work(body)), body)

        return Route(path, answer, methods=["POST"])

    posts = [Route(path, completions, methods=["POST"]) for path in BODIES]
    posts += [posted(path, work) for path, work in tokenizing.routes().items()]
    return app_with(posts, engine.context, lambda: worker.failure, metrics.registry, settings)


def app_with(
    posts: list[Route],
    context: int,
    failure: Callable[[], ApiError | None],
    registry: CollectorRegistry,
    settings: Settings,
) -> Starlette:
    """An app with these routes, and with those that describe the server."""
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "vkq"}
    card["max_model_len"] = context

    async def models(http: Request) -> Response:
        authorize(http, settings)
        return json_response({"object": "list", "data": [card]})

    async def model(http: Request) -> Response:
        authorize(http, settings)
        if http.path_params["name"] != settings.name:
            raise ApiError(404, f"the model here is {settings.name}", "model", "model_not_found")
        return json_response(card)

    async def health(http: Request) -> Response:
        error = failure()
        return error.response(http.scope["path"]) if error else json_response({"status": "ok"})

    async def report(http: Request) -> Response:
        authorize(http, settings)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        *posts,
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
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _refuse),
    )
    app.router.redirect_slashes = False  # behind a balancer, it would name the wrong host
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response()
    if isinstance(error, HTTPException):
        message = (
            f"{error.detail}: {http.method} {http.scope['path']}. This server takes "
            f"POST {', '.join(BODIES)} and GET /v1/models"
        )
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response(http.scope["path"])
