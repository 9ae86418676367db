"""Device memory that is freed together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.launch import Pointer
from vkq.dispatch.pools import PAGE_BYTES, Pools
from vkq.dispatch.tasks import Buffer, Copies, Range, Writes


def pointer_to(at: Range) -> Pointer:
    place: Pointer = at.buffer.place
    return place + at.offset


def range_at(pointer: Pointer, size: int = 1) -> Range:
    """A range over memory that something else owns."""
    return Buffer(size, pointer).whole()


class Heap:
    """A `Memory`. It can also keep graphs and events until it is closed."""

    def __init__(self, device: Gpu) -> None:
        self.device, self.allocated = device, 0
        self._kept: list[Any] = []
        self._pools = Pools(self._allocation)

    def keep(self, thing: Any) -> Any:
        self._kept.append(thing)
        return thing

    def allocate(self, size: int) -> Range:
        if size <= PAGE_BYTES // 2:  # the driver packs these into pages itself
            return range_at(self._allocation(size), size)
        start, offset = self._pools.take(size)
        return range_at(start + offset, size)

    def zeros(self, size: int) -> Range:
        at = self.allocate(size)
        self.device.fill(pointer_to(at), size)
        return at

    def write(self, writes: Writes, copies: Copies = ()) -> None:
        for at, array in writes:
            self.device.write(pointer_to(at), array)
        for source, to in copies:
            self.device.copy(pointer_to(to), pointer_to(source), source.size)

    def read(self, at: Range) -> np.ndarray:
        return self.device.read(pointer_to(at), at.size)

    def upload(self, arrays: Sequence[np.ndarray]) -> Range:
        data = np.concatenate([array.ravel().view(np.uint8) for array in arrays])
        self.allocated += data.size
        return range_at(self.keep(self.device.upload(data)), data.size)

    def on_host(self) -> "Heap":
        return _HostHeap(self)

    def close(self) -> None:
        self.device.settle()
        while self._kept:
            self.device.release(self._kept.pop())

    def _allocation(self, size: int) -> Pointer:
        self.allocated += size
        start: Pointer = self.keep(self.device.allocate(size))
        return start


class _HostHeap(Heap):
    """Pinned host memory, which has the same addresses on the device. Its owner frees it."""

    def __init__(self, owner: Heap) -> None:
        super().__init__(owner.device)
        self._kept = owner._kept
        self._mapped: dict[Buffer, np.ndarray] = {}

    def allocate(self, size: int) -> Range:
        pointer, mapped = self.device.allocate_on_host(size)
        at = range_at(self.keep(pointer), size)
        self._mapped[at.buffer] = mapped
        return at

    def zeros(self, size: int) -> Range:
        self._mapped[(at := self.allocate(size)).buffer].fill(0)
        return at

    def write(self, writes: Writes, copies: Copies = ()) -> None:
        for at, array in writes:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self._mapped[at.buffer][at.offset : at.offset + data.size] = data
        super().write((), copies)

    def upload(self, arrays: Sequence[np.ndarray]) -> Range:
        data = np.concatenate([array.ravel().view(np.uint8) for array in arrays])
        self.write([(at := self.allocate(data.size), data)])
        return at
