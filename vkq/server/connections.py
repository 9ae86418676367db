"""Keeps connections that send nothing from using up the process's open files."""

import asyncio
import socket
import sys
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

ACCEPTED_AT_ONCE = 8  # asyncio counts none of a batch until it has accepted them all
_BACKLOG = 2048
_SPARE_FILES = 128  # for drivers, imports, and connections that are not counted yet


def most_connections() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if files < 0 else max(files - _SPARE_FILES, files // 2)


class Connection(H11Protocol):
    """uvicorn times only the silence after an answer, and a single byte stops that clock."""

    def __init__(
        self, header_seconds: float, limit: int, waiting: dict["Connection", None], **uvicorns: Any
    ) -> None:
        """`waiting` is shared. It has the connections without a request, the oldest first."""
        super().__init__(**uvicorns)
        self._header_seconds, self._limit, self._waiting = header_seconds, limit, waiting
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait(self._header_seconds)
        if len(self.connections) > self._limit:
            next(iter(self._waiting))._drop()

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_timer()  # the body has a time limit of its own
            if not self.cycle.more_body:
                self._waiting.pop(self, None)

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._wait(self.timeout_keep_alive + self._header_seconds)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._waiting.pop(self, None)
        super().connection_lost(exc)

    def _wait(self, seconds: float) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(seconds, self._drop)
        self._waiting[self] = None

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _drop(self) -> None:
        self._waiting.pop(self, None)
        self.transport.abort()


class HttpServer(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has made the backlog as short as its batch
            listener.listen(_BACKLOG)
