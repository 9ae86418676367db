"""The low-bit weight format. docs/reference/weight-format.md describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vkq.weights.bits import from_planes
from vkq.weights.modes import MODES, PLANES_BY_ID, Mode

BLOCK_ROWS = 32
GROUPS = (16, 32, 64, 128)
WHOLE_ROW = 0  # as a group size: one scale for each row


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def block_width(columns: int, group: int = WHOLE_ROW) -> int:
    """A block's width: 128 columns, or 64 where that pads less and still holds a whole group."""
    return 64 if group <= 64 and round_up(columns, 64) % 128 else 128


@dataclass(frozen=True, eq=False, repr=False)
class PackedMatrix:
    """weight = scale * (value - center) + offset, with the values in blocks of bit-planes.

    A tile is 32 rows. `words` holds tile after tile, block after block, plane after plane;
    one plane of one block is [32 rows, width / 32] words.
    """

    shape: tuple[int, int]
    width: int  # columns in a block
    modes: np.ndarray  # uint8 [tiles, blocks] of Mode.id
    words: np.ndarray  # uint32, flat
    group: int = WHOLE_ROW  # columns that share a scale
    scales: np.ndarray | None = None  # float16 or float32 [rows, groups]
    offsets: np.ndarray | None = None  # same type and shape as scales
    center: float = 0.0
    centers: np.ndarray | None = None  # int16 zero points, shaped as scales; not with offsets

    def __repr__(self) -> str:
        modes = "+".join(mode.name for mode in self.modes_used)
        return f"PackedMatrix({self.shape[0]}x{self.shape[1]}, {modes})"

    @cached_property
    def modes_used(self) -> tuple[Mode, ...]:
        return tuple(MODES[i] for i in np.flatnonzero(np.bincount(self.modes.ravel())))

    @cached_property
    def first_planes(self) -> np.ndarray:
        """For each block in storage order, the number of planes before it; then the total."""
        return np.concatenate([[0], np.cumsum(PLANES_BY_ID[self.modes.ravel()])])

    @property
    def tables(self) -> dict[str, Any]:
        """The arrays by row and group that this matrix has."""
        tables = {"scales": self.scales, "offsets": self.offsets, "centers": self.centers}
        return {name: table for name, table in tables.items() if table is not None}

    @property
    def nbytes(self) -> int:
        """Stored size, with padding, scales and (if modes are mixed) the mode map."""
        parts = [self.words, *self.tables.values()]
        if len(self.modes_used) > 1:
            parts.append(self.modes)
        return sum(part.nbytes for part in parts)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / (self.shape[0] * self.shape[1])

    def values(self) -> np.ndarray:
        """The integers, as int16 [rows, columns]."""
        tiles, blocks = self.modes.shape
        planes = self.words.reshape(-1, BLOCK_ROWS, self.width // 32)
        out = np.empty((tiles * blocks, BLOCK_ROWS, self.width), np.int16)
        for mode in self.modes_used:
            chosen = np.flatnonzero(self.modes.ravel() == mode.id)
            words = planes[self.first_planes[chosen, None] + np.arange(mode.planes)]
            out[chosen] = from_planes(words, mode).astype(np.int16) * mode.step - mode.zero
        rows = out.reshape(tiles, blocks, BLOCK_ROWS, -1).swapaxes(1, 2)
        return rows.reshape(tiles * BLOCK_ROWS, -1)[: self.shape[0], : self.shape[1]]

    def to_float(self) -> np.ndarray:
        """The weights, as float32 [rows, columns]."""
        out = self.values().astype(np.float32)
        out -= np.float32(self.center) if self.centers is None else self._by_column(self.centers)
        if self.scales is not None:
            out *= self._by_column(self.scales)
        if self.offsets is not None:
            out += self._by_column(self.offsets)
        return out

    def _by_column(self, by_group: np.ndarray) -> np.ndarray:
        wide = by_group.astype(np.float32)
        if self.group == WHOLE_ROW:
            return wide
        return np.repeat(wide, self.group, axis=1)[:, : self.shape[1]]

    def row_slice(self, start: int, stop: int) -> "PackedMatrix":
        """A view of these rows. `start` is a multiple of 32."""
        stop = min(stop, self.shape[0])
        first, last = start // BLOCK_ROWS, ceil_div(stop, BLOCK_ROWS)
        blocks = self.modes.shape[1]
        begin, end = self.first_planes[[first * blocks, last * blocks]] * self.width
        return replace(
            self,
            shape=(stop - start, self.shape[1]),
            modes=self.modes[first:last],
            words=self.words[begin:end],
            **{name: table[start:stop] for name, table in self.tables.items()},
        )

    def can_take_rows(self, rows: np.ndarray) -> bool:
        """Whether the rows that would share a tile have the same modes."""
        modes = self.modes[_in_tiles(rows) // BLOCK_ROWS]
        return bool((modes == modes[:, :1]).all())

    def take_rows(self, rows: np.ndarray) -> "PackedMatrix":
        """A copy of these rows, which `can_take_rows` allows."""
        tiles, within = np.divmod(_in_tiles(rows), BLOCK_ROWS)
        words, starts = self.words, self.first_planes[:: self.modes.shape[1]]
        if words.size:  # a matrix may stand for its tables alone
            planes, counts = words.reshape(-1, BLOCK_ROWS, self.width // 32), np.diff(starts)
            gathered = [
                planes[starts[tile] + np.arange(counts[tile[0]])[:, None], row]
                for tile, row in zip(tiles, within, strict=True)
            ]
            words = np.concatenate(gathered).ravel()
        return replace(
            self,
            shape=(len(rows), self.shape[1]),
            modes=self.modes[tiles[:, 0]],
            words=words,
            **{name: table[rows] for name, table in self.tables.items()},
        )

    def column_slice(self, start: int, stop: int) -> "PackedMatrix":
        """These columns. `start` is a multiple of 128."""
        stop = min(stop, self.shape[1])
        if (start, stop) == (0, self.shape[1]):
            return self
        first, last = start // self.width, ceil_div(stop, self.width)
        tiles = np.arange(len(self.modes)) * self.modes.shape[1]
        spans = self.first_planes[tiles[:, None] + [first, last]] * self.width
        groups = slice(start // self.group, ceil_div(stop, self.group)) if self.group else slice(1)
        return replace(
            self,
            shape=(self.shape[0], stop - start),
            modes=self.modes[:, first:last],
            words=np.concatenate([self.words[begin:end] for begin, end in spans]),
            **{name: table[:, groups] for name, table in self.tables.items()},
        )

    @property
    def layout(self) -> tuple[object, ...]:
        """The matrix's layout. Matrices can be stacked when theirs are equal."""
        types = {name: table.dtype for name, table in self.tables.items()}
        return self.shape[1], self.width, self.group, self.center, types


def _in_tiles(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, (0, -len(rows) % BLOCK_ROWS), "edge").reshape(-1, BLOCK_ROWS)


def rows_from(convert: Callable[[int, int], PackedMatrix], rows: np.ndarray) -> PackedMatrix:
    """These rows, from a function that gives runs of rows that begin with a tile."""
    first = int(rows.min()) // BLOCK_ROWS * BLOCK_ROWS
    return convert(first, int(rows.max()) + 1).take_rows(rows - first)


def stack_packed(parts: Sequence[PackedMatrix]) -> PackedMatrix:
    """One matrix with the rows of all. Every part but the last is whole tiles."""
    tables: dict[str, Any] = {
        name: np.concatenate([part.tables[name] for part in parts]) for name in parts[0].tables
    }
    return replace(
        parts[0],
        shape=(sum(part.shape[0] for part in parts), parts[0].shape[1]),
        modes=np.concatenate([part.modes for part in parts]),
        words=np.concatenate([part.words for part in parts]),
        **tables,
    )
