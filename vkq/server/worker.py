"""The worker joins the one thread that steps the engine to the event loop that serves clients."""

import asyncio
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from vkq.engine import Engine
from vkq.engine.request import Request
from vkq.errors import DeviceError
from vkq.server.errors import ApiError

# A fast stream's tokens go out a few at a time: each wake of the event loop competes with the
# engine's thread for the interpreter, while the device has only one step queued.
_PACE_SECONDS = 0.004
_IDLE_SECONDS = 0.1


@dataclass(eq=False)
class _Job:
    request: Request
    notified: int  # the length at its reader's last wake
    loop: asyncio.AbstractEventLoop
    updated: asyncio.Event
    due: float = 0.0
    ended: bool = False


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.failure: ApiError | None = None  # once set, nothing more is generated
        self._engine = engine
        self._jobs: list[_Job] = []  # replaced, never changed, as two threads use it
        self._work = threading.Event()

    def start(self, request: Request, updated: asyncio.Event) -> None:
        """Runs a request for the event loop. The event is set at new tokens, and at the end."""
        job = _Job(request, len(request.tokens), asyncio.get_running_loop(), updated)
        self._jobs = [*self._jobs, job]
        if self.failure is not None:
            raise self.failure
        self._engine.scheduler.add(request)
        self._work.set()

    def stop(self, request: Request) -> None:
        request.cancel()
        self._jobs = [job for job in self._jobs if job.request is not request]

    def counts(self) -> tuple[int, int]:
        """The requests that have a slot, and those that wait for one."""
        live = [job.request for job in self._jobs if not job.request.done]
        running = sum(request in self._engine.scheduler.running for request in live)
        return running, len(live) - running

    def run_once(self) -> None:
        """Runs one step, or waits a short while for work."""
        self._work.clear()
        try:
            busy = self.failure is None and self._engine.step()
        except DeviceError as error:
            logging.getLogger("vkq").error("the device has failed, so /health does: %s", error)
            self.abort(ApiError.of(error))
        except Exception as error:
            self._fail(ApiError.of(error))
        else:
            self._notify()
            if not busy:
                self._work.wait(_IDLE_SECONDS)

    def abort(self, error: ApiError) -> None:
        """Fail every request, now and from now on."""
        self.failure = self.failure or error
        self._fail(error)

    def _fail(self, error: ApiError) -> None:
        for job in self._jobs:
            job.request.fail(error)
        self._notify()

    def _notify(self) -> None:
        now, woken = time.monotonic(), []
        for job in self._jobs:
            done, length = job.request.done, len(job.request.tokens)
            if not job.ended and (done or (length > job.notified and now >= job.due)):
                job.notified, job.due, job.ended = length, now + _PACE_SECONDS, done
                woken.append(job)
        if woken:
            with suppress(RuntimeError):  # the loop has closed, and its clients are gone
                woken[0].loop.call_soon_threadsafe(_wake, woken)


def _wake(jobs: list[_Job]) -> None:
    for job in jobs:
        job.updated.set()
