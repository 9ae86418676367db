"""Ranges of one size share allocations, as a driver rounds each allocation up to whole pages.

Layers repeat their sizes, and most models have a multiple of four layers. Then no range is spare.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

from vkq.weights.packed import round_up

T = TypeVar("T")

PAGE_BYTES = 2 << 20  # of a discrete card's memory
# Ranges that may never be taken: at most this fraction of those that were, and so many bytes.
_SPARE_SHARE, _MAX_SPARE_BYTES = 32, 48 << 20
_ALIGNMENT = 512  # as much as any driver gives an allocation's start


class Pools(Generic[T]):
    def __init__(self, allocate: Callable[[int], T]) -> None:
        self._allocate = allocate
        self._taken = Counter[int]()
        self._spare: dict[int, list[tuple[T, int]]] = defaultdict(list)

    def take(self, size: int) -> tuple[T, int]:
        """An allocation, and the offset of a new range in it."""
        spare, stride = self._spare[size], round_up(size, _ALIGNMENT)
        if not spare:
            total, taken = sum(each * n for each, n in self._taken.items()), self._taken[size]
            room = min(total // _SPARE_SHARE, _MAX_SPARE_BYTES) if taken else 0
            counts = (n for n in (1, 2, 4) if (n - 1) * stride <= room and taken % n == 0)
            count = min(counts, key=lambda n: round_up(n * stride, PAGE_BYTES) / n)
            allocation = self._allocate((count - 1) * stride + size)
            spare += [(allocation, index * stride) for index in reversed(range(count))]
        self._taken[size] += 1
        return spare.pop()
