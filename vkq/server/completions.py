"""One request for an answer, in any API, from its body to its last byte."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from vkq.server.access import Workshop, authorize, read_body
from vkq.server.choices import Choice, Delta
from vkq.server.client import GONE, Client
from vkq.server.errors import ApiError, json_response, queue_full
from vkq.server.metrics import Metrics
from vkq.server.preparation import Preparer
from vkq.server.protocols import BODIES
from vkq.server.protocols.base import Writer
from vkq.server.settings import Settings
from vkq.server.worker import Worker


class Completions:
    """Serves its routes as plain ASGI: Starlette would not see a client leave the queue."""

    def __init__(
        self,
        preparer: Preparer,
        workshop: Workshop,
        worker: Worker,
        slots: int,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._preparer, self._workshop, self._worker = preparer, workshop, worker
        self._slots, self._metrics, self._settings = slots, metrics, settings
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, client = Request(scope, receive), Client(send, self._settings.client_seconds)
        status = 200
        try:
            authorize(http, self._settings)
            self._require_room()  # before a body that may be large, and again after it
            body = await read_body(http, self._settings)
            self._require_room()
            self._admitted += 1
            try:
                await self._answer(http, body, client)
            finally:
                self._admitted -= 1
        except ClientDisconnect:
            status = GONE
        except Exception as caught:
            error = ApiError.of(caught).with_traceback(None)  # a cycle would keep the body
            status = error.status
            await client.refuse(http, error)
        finally:
            self._metrics.requests.labels(status).inc()

    def _require_room(self) -> None:
        if self._worker.failure is not None:
            raise self._worker.failure
        if self._admitted >= self._slots + self._settings.max_queue:
            raise queue_full(self._settings.max_queue)

    async def _answer(self, http: Request, body: bytes, client: Client) -> None:
        start, prepare = time.perf_counter(), partial(self._prepare, http.scope["path"])
        writer, streamed = await self._workshop.run(prepare, body)
        async with aclosing(self._generate(writer.choices, http.receive, start)) as batches:
            if not streamed:
                deltas = [delta async for batch in batches for delta in batch]
                response = await run_in_threadpool(lambda: json_response(writer.whole(deltas)))
                await response(http.scope, http.receive, client.send)
                return
            # The status waits for the first token, so that a balancer can retry a failure.
            async for batch in batches:
                if not client.started:
                    await client.open_stream(writer.failure)
                    await client.stream(writer.opening())
                await client.stream(event for delta in batch for event in writer.events(delta))
        await client.stream(writer.closing(), more=False)

    def _prepare(self, path: str, body: bytes) -> tuple[Writer, bool]:
        asked = BODIES[path].parse(body)
        choices = self._preparer.choices(asked.parameters())
        return asked.writer(choices, self._settings.name), asked.stream

    async def _generate(
        self, choices: list[Choice], receive: Receive, start: float
    ) -> AsyncGenerator[list[Delta], None]:
        # No more than a batch of choices is queued at once, so other clients get their turns.
        waiting, running, updated, first = deque(choices), list[Choice](), asyncio.Event(), True
        leaving = asyncio.create_task(_cancel_when_gone(receive, choices, updated))
        try:
            while waiting or running:
                while waiting and len(running) < self._slots:
                    running.append(waiting.popleft())
                    self._worker.start(running[-1].request, updated)
                await updated.wait()
                updated.clear()
                if leaving.done():
                    raise ClientDisconnect
                deltas = [delta for choice in running for delta in choice.read()]
                if first:
                    self._metrics.first_token.observe(time.perf_counter() - start)
                    first = False
                for choice in (delta.choice for delta in deltas if delta.last):
                    running.remove(choice)
                    self._stop(choice)  # the engine knows nothing of stop strings
                if not waiting and not running:
                    self._metrics.duration.observe(time.perf_counter() - start)
                yield deltas
        finally:
            leaving.cancel()
            for choice in running:
                self._stop(choice)

    def _stop(self, choice: Choice) -> None:
        self._worker.stop(choice.request)
        self._metrics.count_tokens(choice)


async def _cancel_when_gone(
    receive: Receive, choices: list[Choice], updated: asyncio.Event
) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    for choice in choices:
        choice.request.cancel()
    updated.set()
