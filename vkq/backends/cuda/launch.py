"""Kernels and their launches, as data."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SOURCES = Path(__file__).with_name("kernels")


@dataclass(frozen=True)
class Kernel:
    """The function NAME of kernels/NAME.cu, with a value for each of its macros."""

    name: str
    constants: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(name: str, **constants: float) -> "Kernel":
        return Kernel(name, tuple(sorted((key, int(value)) for key, value in constants.items())))

    @property
    def defines(self) -> list[str]:
        return [f"-D{key}={value}" for key, value in self.constants]


@dataclass(frozen=True)
class Pointer:
    address: int

    def __add__(self, size: int) -> "Pointer":
        return Pointer(self.address + size)


Scalar = Pointer | None | int | float  # a pointer, a null pointer, an int or a float
Argument = Scalar | tuple[Scalar, ...]  # a tuple is a structure, with eight bytes for each field


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: tuple[int, int, int]
    threads: int
    arguments: Sequence[Argument]
    shared_bytes: int = 0  # dynamic
    # May start before the launch ahead of it ends, where the GPU can do that. The kernel calls
    # `wait_for_inputs` before it touches memory that any other kernel writes or reads.
    early: bool = False

    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """The address of each argument, and the memory that they point into."""
        parts = [_packed(argument) for argument in self.arguments]
        values = np.frombuffer(b"".join(parts), np.uint64)
        starts = np.cumsum([0, *map(len, parts[:-1])], dtype=np.uint64)
        return starts + np.uint64(values.ctypes.data), values


def _packed(argument: Argument) -> bytes:
    if isinstance(argument, tuple):
        return b"".join(map(_packed, argument))
    if isinstance(argument, Pointer):
        return struct.pack("<Q", argument.address)
    if isinstance(argument, float):
        return struct.pack("<f4x", argument)
    return struct.pack("<i4x", argument or 0)
