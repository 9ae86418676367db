"""A dispatch as data, with the byte ranges that it reads and writes."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from vkq.backends.spirv.pipelines import Pipeline

BINDINGS = 8  # every device has so many storage buffers, or is refused


@dataclass(eq=False)
class Buffer:
    size: int
    place: Any = None  # where a backend keeps it; None for scratch, which the memory plan places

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


def words(values: Iterable[int | float]) -> bytes:
    return b"".join(struct.pack("<f" if isinstance(v, float) else "<I", v) for v in values)


class Store(Protocol):
    """Device memory that lasts as long as a model."""

    def allocate(self, size: int) -> Range: ...

    def zeros(self, size: int) -> Range: ...

    def write(self, writes: Sequence[tuple[Range, np.ndarray]]) -> None: ...

    def read(self, at: Range) -> np.ndarray: ...

    def upload(self, arrays: Sequence[np.ndarray]) -> Range:
        """The arrays' bytes, one after another."""


class Access(Protocol):
    """All that waves and the memory plan need to know of a task, on any backend."""

    @property
    def reads(self) -> list[Range]: ...

    @property
    def writes(self) -> list[Range]: ...


@dataclass(frozen=True)
class Cost:
    rows: int = 0
    multiplies_per_row: int = 0
    bytes_read: int = 0  # of weights or KV cache
    per_position: bool = False  # the two above are for each position that is attended to


@dataclass(frozen=True, eq=False)
class Task:
    """One dispatch. Bindings that this specialization doesn't touch are left out."""

    pipeline: Pipeline
    constants: Mapping[str, int | float]
    bindings: Mapping[str, Range]
    groups: tuple[int, int, int]
    push: Mapping[str, int | float] = field(default_factory=dict)
    label: str = ""  # what a profile calls it
    cost: Cost = Cost()

    @property
    def writes(self) -> list[Range]:
        return [at for name, at in self.bindings.items() if name in self.pipeline.written]

    @property
    def reads(self) -> list[Range]:
        return [at for name, at in self.bindings.items() if name not in self.pipeline.written]

    @property
    def slots(self) -> list[Range]:
        """A range for every binding. An unused one repeats another of its kind: no new hazard."""
        numbers = self.pipeline.bindings
        slots = [self.reads[0]] * BINDINGS
        for name in self.pipeline.written:
            slots[numbers[name]] = self.writes[0]
        for name, at in self.bindings.items():
            slots[numbers[name]] = at
        return slots

    @property
    def push_bytes(self) -> bytes:
        return words(self.push.get(name, 0) for name in self.pipeline.push)
