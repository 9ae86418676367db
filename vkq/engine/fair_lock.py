"""Lets threads share an engine, with no thread of its own: whoever lacks a token runs a step."""

import threading
from collections.abc import Callable
from typing import TypeVar

from vkq.errors import InputError

Result = TypeVar("Result")


class _Ticket:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.gate = threading.Lock()  # later tickets wait here, and pass through
        self.live = threading.Lock()  # only its own thread ever holds this


class FairLock:
    """A lock that threads get in the order that they asked for it.

    With a plain lock, the thread that steps would take it straight back, while those whose tokens
    it had just made were still waiting.

    It is released by `with` on bare locks, which Ctrl-C cannot cut short as it can a `finally`.
    """

    def __init__(self) -> None:
        self._queue: dict[_Ticket, None] = {}  # in order; it is added to and copied atomically

    @property
    def is_held(self) -> bool:
        return any(ticket.live.locked() for ticket in self._queue.copy())

    def share(self, step: Callable[[], object], served: Callable[[], bool]) -> None:
        """Run `step`, unless another thread's step serves this one first."""
        mine = _Ticket()
        with mine.gate, mine.live:
            if self._wait(mine, served):
                step()

    def alone(self, work: Callable[[], Result]) -> Result:
        mine = _Ticket()
        with mine.gate, mine.live:
            self._wait(mine, lambda: False)
            return work()

    def _wait(self, mine: _Ticket, served: Callable[[], bool]) -> bool:
        """Waits for the earlier tickets. Returns whether this thread still needs the lock."""
        self._queue[mine] = None
        for ticket in self._queue.copy():
            if ticket is mine:
                break
            if ticket.live.locked():
                if ticket.thread == mine.thread:
                    raise InputError("the model is in a step: call it after this handler returns")
                with ticket.gate:
                    pass
            self._queue.pop(ticket, None)
            if served():
                return False
        return not served()
