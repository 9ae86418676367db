"""A server's life: uvicorn in a thread of its own, and the engine in the caller's."""

import math
import socket
import threading
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from vkq.checkpoints import Tokenizer
from vkq.engine import Engine
from vkq.server.access import HostGuard
from vkq.server.app import build_app
from vkq.server.connections import ACCEPTED_AT_ONCE, Connection, HttpServer, most_connections
from vkq.server.errors import ApiError
from vkq.server.listening import is_exposed
from vkq.server.settings import Settings
from vkq.server.worker import Worker

_SHUTDOWN_GRACE_SECONDS = 0.5  # for errors to reach the clients whose answers are cut short
_IDLE_CONNECTION_SECONDS = 75  # longer than balancers keep theirs, so that they close first


class BaseServer(ABC):
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._settings, self._guard = settings, HostGuard(app, settings)
        connection: Any = partial(Connection, settings.header_seconds, most_connections(), {})
        config = uvicorn.Config(
            self._guard,
            loop="asyncio",
            interface="asgi3",
            http=connection,
            backlog=ACCEPTED_AT_ONCE,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        self._http = HttpServer(config)
        self._deadline = math.inf

    def run(self, listener: socket.socket) -> None:
        """Serve until `drain` has finished. In the main thread, Ctrl-C interrupts even a step."""
        self._guard.active &= not is_exposed(listener)
        thread = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and time.monotonic() < self._deadline:
                self._work()
        finally:
            self._abort(ApiError(503, "the server is stopping", code="shutting_down"))
            self._http.should_exit = True
            thread.join(_SHUTDOWN_GRACE_SECONDS)
            self._http.force_exit = True

    def drain(self) -> None:
        """Take no more connections, and finish the requests in hand. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + self._settings.drain_seconds)
        self._http.should_exit = True

    @abstractmethod
    def _work(self) -> None:
        """Does a short piece of the caller's thread's work, or waits a short while."""

    @abstractmethod
    def _abort(self, error: ApiError) -> None:
        """Fails every request, now and from now on."""


class Server(BaseServer):
    """Serves one engine in this process."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, settings: Settings) -> None:
        self._worker = Worker(engine)
        super().__init__(build_app(engine, tokenizer, self._worker, settings), settings)

    def _work(self) -> None:
        self._worker.run_once()

    def _abort(self, error: ApiError) -> None:
        self._worker.abort(error)
