"""The server in front of the replicas. It checks who may ask, and passes the bytes along."""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from vkq.server.access import Workshop, authorize, read_body
from vkq.server.app import app_with
from vkq.server.client import GONE, Client
from vkq.server.errors import ApiError, queue_full
from vkq.server.protocols import BODIES
from vkq.server.replicas.cluster import Deployment
from vkq.server.server import BaseServer
from vkq.server.settings import Settings
from vkq.server.tokenizing import Tokenizing

_POLL_SECONDS = 0.25
_PREFIX = 256  # characters or tokens that tell one raw text from another


class Router(BaseServer):
    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self._deployment, self._workshop = deployment, Workshop()
        self._running = deployment.running()
        self._stopped: ApiError | None = None
        self._cuts: set[Callable[[], object]] = set()  # each ends a request in flight
        registry = CollectorRegistry()
        self._requests = Counter(
            "vkq_requests", "Requests, by status.", ["status"], registry=registry
        )
        replicas = Gauge("vkq_replicas", "Replicas that take requests.", registry=registry)
        healthy = Gauge("vkq_healthy", "1 if /health passes.", registry=registry)
        replicas.set_function(lambda: self._running)
        healthy.set_function(lambda: not self._failure())
        ProcessCollector(registry=registry)
        routes = [Route(path, self, methods=["POST"]) for path in (*BODIES, *Tokenizing.PATHS)]
        app = app_with(routes, deployment.context, self._failure, registry, settings)
        super().__init__(app, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, client = Request(scope, receive), Client(send, self._settings.client_seconds)
        try:
            authorize(http, self._settings)
            body = await read_body(http, self._settings)
            if failure := self._failure():
                raise failure
            key = await self._workshop.run(partial(conversation_key, scope["path"]), body)
            status = await self._until_gone(
                self._forward(scope["path"], body, key, client), receive
            )
        except ClientDisconnect:
            status = GONE
        except Exception as caught:
            error = ApiError.of(caught).with_traceback(None)
            status = error.status
            await client.refuse(http, error)
        self._requests.labels(status).inc()

    def _work(self) -> None:
        time.sleep(_POLL_SECONDS)
        self._running = self._deployment.running()

    def _abort(self, error: ApiError) -> None:
        self._stopped = error
        for cut in self._cuts.copy():
            with suppress(RuntimeError):  # the loop has closed, and its clients are gone
                cut()

    def _failure(self) -> ApiError | None:
        if self._stopped or self._running:
            return self._stopped
        return ApiError(503, "no replica is running: try again later", code="no_replica")

    async def _until_gone(self, work: Coroutine[Any, Any, int], receive: Receive) -> int:
        """Cancels the work if its client leaves, or if the server stops."""
        forwarding, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
        self._cuts.add(cut := partial(leaving.get_loop().call_soon_threadsafe, leaving.cancel))
        try:
            await asyncio.wait([forwarding, leaving], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                return forwarding.result()
            raise self._stopped or ClientDisconnect()
        finally:
            self._cuts.remove(cut)
            forwarding.cancel()
            leaving.cancel()

    async def _forward(self, path: str, body: bytes, key: str, client: Client) -> int:
        from ray.exceptions import RayError
        from ray.serve.exceptions import BackPressureError, RayServeException

        answer = self._deployment.handle.post.options(stream=True, session_id=key).remote(
            path, body
        )
        start: Message = {}
        try:
            async for message in answer:
                # The status waits for the body, as an error could not follow a declared length.
                if message["type"] == "http.response.start":
                    start = message
                    continue
                if not client.started:
                    await client.send(start)
                await client.send(message)
                if not message.get("more_body"):
                    return int(start["status"])
            raise ApiError(500, "the replica's answer broke off")
        except BackPressureError:
            raise queue_full(self._settings.max_queue) from None
        except (RayError, RayServeException):
            message = "the replica that had this request has failed: send it again"
            raise ApiError(503, message, code="replica_failed") from None
        except BaseException:
            answer.cancel()
            raise


def conversation_key(path: str, body: bytes) -> str:
    """The same for every turn of a conversation, since they all begin alike."""
    opening: object = len(body)
    if path in BODIES:
        asked = BODIES[path].parse(body).parameters()
        if asked.messages is None:
            opening = asked.prompts[0][:_PREFIX]
        else:
            roles = [message["role"] for message in asked.messages]
            opening = asked.messages[: [*roles, "user"].index("user") + 1]
    return hashlib.sha256(json.dumps(opening).encode()).hexdigest()
