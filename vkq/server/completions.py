"""One request to /v1/chat/completions or /v1/completions, from its body to its last byte."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from vkq.checkpoints import Tokenizer
from vkq.engine import Engine
from vkq.errors import Error
from vkq.server.access import authorize, read_body
from vkq.server.errors import ApiError, json_response
from vkq.server.metrics import Metrics
from vkq.server.parameters import Parameters, parse
from vkq.server.replies import Delta, Json, Reply
from vkq.server.settings import Settings
from vkq.server.token_bytes import TokenBytes
from vkq.server.worker import Worker
from vkq.text.streaming import Answer

_GONE = 499  # nginx's status for a client that left
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Completions:
    """Serves both routes as plain ASGI: Starlette would not see a client leave the queue."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        worker: Worker,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._engine, self._tokenizer, self._worker = engine, tokenizer, worker
        self._metrics, self._settings = metrics, settings
        self._token_bytes = TokenBytes(tokenizer)
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, client = Request(scope, receive), _Client(send, self._settings.client_seconds)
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
            status = _GONE
        except Exception as caught:
            error = ApiError.of(caught).with_traceback(None)  # a cycle would keep the body
            status = error.status
            await client.refuse(http, error)
        finally:
            self._metrics.requests.labels(status).inc()

    def _require_room(self) -> None:
        if self._worker.failure is not None:
            raise self._worker.failure
        if self._admitted >= self._engine.scheduler.width + self._settings.max_queue:
            message = f"the queue is full ({self._settings.max_queue} requests): try again later"
            raise ApiError(429, message, None, "queue_full", {"Retry-After": "1"})

    async def _answer(self, http: Request, body: bytes, client: "_Client") -> None:
        start = time.perf_counter()
        chat = http.scope["path"].endswith("/chat/completions")
        reply = await run_in_threadpool(self._prepare, body, chat)
        async with aclosing(self._generate(reply, http.receive, start)) as batches:
            if not reply.asked.stream:
                pieces = [piece async for batch in batches for piece in batch]
                await json_response(reply.whole(pieces))(http.scope, http.receive, client.send)
                return
            # The status waits for the first token, so that a balancer can retry a failure.
            async for batch in batches:
                opening = [] if client.streaming else reply.opening()
                await client.stream([*opening, *map(reply.chunk, batch)])
        await client.stream(reply.closing(), "data: [DONE]\n\n", more=False)

    def _prepare(self, body: bytes, chat: bool) -> Reply:
        engine, tokenizer = self._engine, self._tokenizer
        asked = parse(body, chat, tokenizer.defaults.sampling)
        try:
            ids = self._encode(asked)
            # Timings decide what is drafted, and that can tip a near-tie. A seed must repeat.
            request = engine.request(
                ids,
                asked.sampling,
                asked.max_tokens or engine.context,
                tokenizer.stop_ids,
                asked.logprobs,
                speculate=not asked.seeded,
            )
        except ApiError:
            raise
        except Error as error:
            raise ApiError(400, str(error), _prompt_name(asked)) from None
        if asked.logprobs is not None:
            self._token_bytes(0)  # the first call is too slow for the event loop
        answer = Answer(tokenizer, asked.stops, () if chat else ids)
        return Reply(asked, request, answer, self._token_bytes, self._settings.name)

    def _encode(self, asked: Parameters) -> list[int]:
        tokenizer, context = self._tokenizer, self._engine.context
        ids: list[int] = asked.prompt
        if asked.chat and not tokenizer.has_chat_template:
            raise ApiError(400, "this model has no chat template: use /v1/completions", "messages")
        if asked.chat:
            ids = tokenizer.encode_chat(asked.prompt)
        elif isinstance(asked.prompt, str):
            ids = tokenizer.encode(asked.prompt)
        if len(ids) >= context:
            message = (
                f"the prompt has {len(ids)} tokens but the context holds {context}, with the "
                "answer: shorten it, or serve with a larger --context if the model allows"
            )
            raise ApiError(400, message, _prompt_name(asked), "context_length_exceeded")
        return ids

    async def _generate(
        self, reply: Reply, receive: Receive, start: float
    ) -> AsyncGenerator[list[Delta], None]:
        with self._worker.running(reply.request) as updated:
            leaving = asyncio.create_task(_cancel_when_gone(receive, reply, updated))
            try:
                while reply.finish_reason is None:
                    await updated.wait()
                    updated.clear()
                    if leaving.done():
                        raise ClientDisconnect
                    first = reply.answer.generated == 0
                    pieces = list(reply.read())
                    if first:
                        self._metrics.first_token.observe(time.perf_counter() - start)
                    if reply.finish_reason is not None:
                        reply.request.cancel()  # the engine knows nothing of stop strings
                        self._metrics.duration.observe(time.perf_counter() - start)
                    yield pieces
            finally:
                leaving.cancel()
                self._metrics.count_tokens(reply)


class _Client:
    def __init__(self, send: Send, timeout: float) -> None:
        self.streaming = False
        self._send, self._timeout = send, timeout

    async def send(self, message: Message) -> None:
        try:
            await asyncio.wait_for(self._send(message), self._timeout)
        except (asyncio.TimeoutError, OSError):
            raise ClientDisconnect from None

    async def stream(self, events: Iterable[Json], end: str = "", more: bool = True) -> None:
        if not self.streaming:
            self.streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self.send(start)
        if text := "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end:
            body = text.encode()
            await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def refuse(self, http: Request, error: ApiError) -> None:
        with suppress(ClientDisconnect):
            if self.streaming:
                await self.stream([error.body()], more=False)
            else:
                await error.response()(http.scope, http.receive, self.send)


async def _cancel_when_gone(receive: Receive, reply: Reply, updated: asyncio.Event) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reply.request.cancel()
    updated.set()


def _prompt_name(asked: Parameters) -> str:
    return "messages" if asked.chat else "prompt"
