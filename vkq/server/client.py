"""The way back to a client, who may leave or stop reading at any time."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Send

from vkq.server.errors import ApiError
from vkq.server.protocols.base import event

GONE = 499  # nginx's status for a client that left
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Client:
    def __init__(self, send: Send, timeout: float) -> None:
        self.started = False  # whether the status has gone out
        self._send, self._timeout = send, timeout
        self._last_event: Callable[[ApiError], str] | None = None

    async def send(self, message: Message) -> None:
        self.started = True
        try:
            await asyncio.wait_for(self._send(message), self._timeout)
        except (asyncio.TimeoutError, OSError):
            raise ClientDisconnect from None

    async def open_stream(self, last_event: Callable[[ApiError], str]) -> None:
        """`last_event` writes an error, if one ends the stream."""
        self._last_event = last_event
        await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def stream(self, events: Iterable[str], more: bool = True) -> None:
        if body := "".join(events).encode():
            await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def refuse(self, http: Request, error: ApiError) -> None:
        path = http.scope["path"]
        with suppress(ClientDisconnect):
            if not self.started:
                await error.response(path)(http.scope, http.receive, self.send)
            elif self._last_event is not None:
                await self.stream([self._last_event(error)], more=False)
            else:
                await self.stream([event(error.body_for(path))], more=False)
