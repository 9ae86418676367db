"""Sends a file's bytes to a device as they are, and has a kernel check and repack them there."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from vkq.dispatch.tasks import Memory, Range
from vkq.weights.layout import Stack
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up
from vkq.weights.raw import Packing

STAGING_BYTES = 32 << 20
_COPY_BYTES = 2 << 20  # that one thread reads at a time
_MAX_THREADS = 8
_PLACE_BYTES = 8


class RepackPart(NamedTuple):
    """The kernel's arguments for one part of the layout, in the order that it takes them."""

    out_at: int  # in words
    map_at: int
    halves: int  # in one row of a chunk
    chunks: int  # in a unit
    units: int  # in a row
    unit_bytes: int
    row_bytes: int
    holds_floats: int

    @property
    def tile_words(self) -> int:
        return BLOCK_ROWS // 2 * self.halves * self.chunks * self.units


class RepackBuffers(NamedTuple):
    bit_maps: Range
    result: Range
    fault: Range  # the kernel sets this word if a scale is not finite


class Repacker(ABC):
    """Sends rows through a staging buffer, which holds two words for each and then their bytes.

    The words count bits: to the start of the row, and from each of its words to the next.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._maps: dict[Packing, Range] = {}
        self._fault: Range | None = None
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))

    @abstractmethod
    def staging(self) -> np.ndarray:
        """STAGING_BYTES of host memory that the device copies from quickly."""

    @abstractmethod
    def run(
        self, size: int, tiles: int, parts: Sequence[RepackPart], buffers: RepackBuffers
    ) -> None:
        """Copies so many staged bytes to the device, runs the kernel for each part, and waits."""

    def close(self) -> None:
        self._pool.shutdown()

    def takes(self, whole: Stack) -> bool:
        return bool(whole.raw) and _rows_at_once(whole) > 0

    def fill(
        self, whole: Stack, start: int, stop: int, at: Range, offsets: Mapping[str, int]
    ) -> None:
        """Writes these rows to a shard, whose parts begin at `offsets`, in bytes."""
        raw, at_once = whole.raw[0], _rows_at_once(whole)
        packing, self._fault = raw.packing, self._fault or self._memory.zeros(4)
        if packing not in self._maps:
            self._maps[packing] = self._memory.upload(list(packing.bit_maps.values()))
        parts, map_at = [], 0
        for name, bit_map in packing.bit_maps.items():
            sizes = bit_map.shape[1] // 16, len(bit_map), raw.units, packing.unit_bytes
            floats = packing.holds_floats(name)
            parts.append(RepackPart(offsets[name] // 4, map_at, *sizes, raw.row_bytes, floats))
            map_at += bit_map.size
        for top in range(start, stop, at_once):
            bottom, done = min(top + at_once, stop), (top - start) // BLOCK_ROWS
            moved = [part._replace(out_at=part.out_at + done * part.tile_words) for part in parts]
            size, tiles = self._stage(whole, top, bottom), ceil_div(bottom - top, BLOCK_ROWS)
            self.run(size, tiles, moved, RepackBuffers(self._maps[packing], at, self._fault))
        if self._memory.read(self._fault).any():
            whole.name_damage()

    def _stage(self, whole: Stack, top: int, bottom: int) -> int:
        """Returns the number of bytes that it has staged."""
        staging, (owners, stored, shifts) = self.staging(), whole.raw_rows(top, bottom)
        places = np.empty((len(stored), 2), np.uint32)
        used = _PLACE_BYTES * round_up(len(stored), BLOCK_ROWS)
        copies: list[tuple[np.ndarray, np.ndarray]] = []
        for index, raw in enumerate(whole.raw):
            for first, last in _runs(stored[owners == index]):
                source, row_step, word_step = raw.data[first : last + 1], raw.row_bytes, 4
                if isinstance(raw.data, np.ndarray) and not raw.data.flags.c_contiguous:
                    source, row_step, word_step = source.T, 4, 4 * len(source)
                own = (owners == index) & (stored >= first) & (stored <= last)
                places[own, 0] = 8 * (used + (stored[own] - first) * row_step) + shifts[own]
                places[own, 1] = 8 * word_step
                to = staging[used : used + source.nbytes].view(source.dtype).reshape(source.shape)
                pieces = ceil_div(source.nbytes, _COPY_BYTES)
                copies += zip(
                    np.array_split(to, pieces), np.array_split(source, pieces), strict=True
                )
                used += source.nbytes
        places = np.pad(places, ((0, -len(places) % BLOCK_ROWS), (0, 0)), "edge")
        staging[: places.nbytes] = places.view(np.uint8).ravel()
        list(self._pool.map(lambda pair: _move(*pair), copies))
        return round_up(used, 4)


def _rows_at_once(whole: Stack) -> int:
    """Whole pairs of tiles that fit the staging buffer, and that one axis of a grid can count."""
    raw = whole.raw[0]
    rows = STAGING_BYTES // (ceil_div(raw.row_bytes, raw.sharing) + _PLACE_BYTES)
    return min(rows // (2 * BLOCK_ROWS), 1 << 14) * 2 * BLOCK_ROWS


def _runs(rows: np.ndarray) -> list[tuple[int, int]]:
    """The first and the last of each run of these rows that has no gap."""
    rows = np.sort(rows)  # np.unique would take longer than copying the rows does
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs if len(run)]


def _move(to: np.ndarray, source: np.ndarray) -> None:
    """Copies, and unmaps a file's pages again, so that the process does not grow by the file."""
    to[:] = source
    mapped = source.base
    while isinstance(mapped, np.ndarray | memoryview):
        mapped = mapped.base if isinstance(mapped, np.ndarray) else mapped.obj
    if (
        isinstance(mapped, mmap.mmap)
        and source.size
        and source.flags.c_contiguous
        and hasattr(mmap, "MADV_DONTNEED")
    ):
        start = source.ctypes.data - np.frombuffer(mapped, np.uint8).ctypes.data
        skipped = start % mmap.PAGESIZE
        mapped.madvise(mmap.MADV_DONTNEED, start - skipped, skipped + source.nbytes)
