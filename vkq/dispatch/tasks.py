"""A kernel launch as plain data, with the byte ranges that it reads and writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Grid = tuple[int, int, int]  # workgroups, or thread blocks, on each axis


@dataclass(eq=False)
class Buffer:
    size: int
    place: Any = None  # where a backend keeps it; None for scratch, which goes in the arena

    def whole(self) -> "Range":
        return Range(self, 0, self.size)


@dataclass(frozen=True)
class Range:
    buffer: Buffer
    offset: int
    size: int

    def overlaps(self, other: "Range") -> bool:
        return (
            self.buffer is other.buffer
            and self.offset < other.offset + other.size
            and other.offset < self.offset + self.size
        )

    def part(self, offset: int, size: int) -> "Range":
        return Range(self.buffer, self.offset + offset, size)


def scratch(size: int) -> Range:
    return Buffer(size).whole()


Writes = Sequence[tuple[Range, np.ndarray]]
Copies = Sequence[tuple[Range, Range]]  # from, to


class Memory(Protocol):
    """Device memory that lasts as long as a model."""

    def allocate(self, size: int) -> Range: ...

    def zeros(self, size: int) -> Range: ...

    def upload(self, arrays: Sequence[np.ndarray]) -> Range:
        """Allocates room for the arrays' bytes, and writes them one after another."""

    def write(self, writes: Writes, copies: Copies = ()) -> None:
        """Writes each array at the start of its range, and makes the copies on the device."""

    def read(self, at: Range) -> np.ndarray: ...

    def on_host(self) -> "Memory":
        """Host memory that kernels read over the bus. It is freed with this."""


@dataclass(frozen=True)
class Cost:
    """A task's work, for the watchdog's budget and for profiles."""

    rows: int = 0
    multiplies_per_row: int = 0
    bytes_read: int = 0  # of weights or KV cache
    per_position: bool = False  # the two above are for each position that is attended to


@dataclass(frozen=True, eq=False)
class Task:
    """One launch of a kernel. Each backend has a function that makes its tasks."""

    kernel: str
    constants: Mapping[str, int | float]  # that the kernel is compiled for
    grid: Grid
    arguments: Mapping[str, Any]  # ranges and numbers, by the kernel's names for them
    reads: tuple[Range, ...]
    writes: tuple[Range, ...]
    label: str = ""  # what a profile calls it
    cost: Cost = Cost()
    shared_bytes: int = 0  # of shared memory that is sized at launch
