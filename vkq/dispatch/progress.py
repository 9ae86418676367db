"""Lets a caller follow a model onto its device. The plugin protocol has no argument for that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_follower: ContextVar[Callable[[int, int], None]] = ContextVar("follower")


@contextmanager
def following_loads(report: Callable[[int, int], None]) -> Iterator[None]:
    """Meanwhile, each load in this thread calls `report(done, total)` as it goes."""
    token = _follower.set(report)
    try:
        yield
    finally:
        _follower.reset(token)


def report_load(done: int, total: int) -> None:
    if report := _follower.get(None):
        report(done, total)
