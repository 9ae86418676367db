"""Lookup by the type of an op."""

from typing import TypeVar

from vkq.errors import UnsupportedOpError

T = TypeVar("T")


class OpTable(dict[type, T]):
    """An entry for each type of op or epilogue. A subclass does not get its parent's entry."""

    def __init__(self, owner: str, entries: dict[type, T]) -> None:
        super().__init__(entries)
        self._owner = owner

    def __missing__(self, kind: type) -> T:
        raise UnsupportedOpError(f"{self._owner} has no entry for {kind.__name__}")
