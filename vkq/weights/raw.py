"""Rows as a file holds them, where their layout on a device is the same bits in another order.

A bit map says where each bit comes from, so one kernel repacks every such type. `repack` here is
its reference.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from vkq.weights.format import Format, Scales
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix, ceil_div, rows_from

# An entry of a bit map is the number of a bit in its unit, with this flag if it is inverted.
INVERTED = 1 << 31
NO_BIT = (1 << 30) - 1  # it lies past the end of any row, where bits read as zero


@dataclass(frozen=True, eq=False)
class Packing:
    """How one type's bytes become a format. A unit is the fewest columns that both keep whole."""

    name: str
    unit: Format  # its `columns` are those of one unit
    unit_bytes: int
    # For each part of the layout, uint32 [chunks, bits]. A tile holds a chunk of all its 32 rows
    # together, and each chunk is whole 16-bit halves.
    bit_maps: Mapping[str, np.ndarray]
    grid: np.ndarray | None = None  # the vector table

    def holds_floats(self, part: str) -> bool:
        """Whether the part is f16 numbers, which must be finite."""
        return part == "offsets" or (part == "scales" and self.unit.scales == Scales.HALF)


@dataclass(frozen=True, eq=False)
class ZippedRows:
    """Rows of bytes whose blocks have their parts in several arrays. Indexing copies some rows."""

    parts: tuple[np.ndarray, ...]  # each uint8 [rows, blocks, bytes]
    order: np.ndarray  # row r is row order[r] of the parts
    itemsize = 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.order), sum(part[0].size for part in self.parts)

    def __getitem__(self, rows: np.ndarray | slice | int) -> np.ndarray:
        blocks = np.concatenate([part[self.order[rows]] for part in self.parts], -1)
        return blocks.reshape(*blocks.shape[:-2], self.shape[1])


@dataclass(frozen=True, eq=False)
class RawRows:
    packing: Packing
    columns: int
    # [stored rows, bytes], or the transpose of an array of 32-bit words; often a mapped file.
    data: np.ndarray | ZippedRows
    order: np.ndarray  # row r of the matrix is in data[order[r]]
    shifts: np.ndarray | None = None  # and begins at this bit, where rows share their bytes
    sharing: int = 1  # so many neighbouring rows have one stored row
    # If the bit maps give only the planes: all else for some rows, as a matrix with no words.
    tables: Callable[[int, int], PackedMatrix] | None = None

    @property
    def row_bytes(self) -> int:
        return int(self.data.shape[1] * self.data.itemsize)

    @property
    def format(self) -> Format:
        return replace(self.packing.unit, columns=self.columns)

    @property
    def units(self) -> int:
        return ceil_div(self.columns, self.packing.unit.columns)

    def row_slice(self, start: int, stop: int) -> "RawRows":
        shifts, whole = None if self.shifts is None else self.shifts[start:stop], self.tables
        tables = whole and (lambda first, last: whole(start + first, start + last))
        return replace(self, order=self.order[start:stop], shifts=shifts, tables=tables)

    def take_rows(self, rows: np.ndarray) -> "RawRows | None":
        """These rows, or None if that would part some that share their bytes."""
        order, whole = self.order[rows], self.tables
        if isinstance(self.data, ZippedRows):  # a device is sent long runs, not a row at a time
            data = replace(self.data, order=self.data.order[order])
            return replace(self, data=data, order=in_order(len(order)))
        if (order != order[:: self.sharing].repeat(self.sharing)[: len(order)]).any():
            return None
        shifts = None if self.shifts is None else self.shifts[rows]
        tables = whole and (lambda first, last: rows_from(whole, rows[first:last]))
        return replace(self, order=order, shifts=shifts, tables=tables)


@lru_cache(16)
def in_order(rows: int) -> np.ndarray:
    """The order that moves no row. Matrices share it, as experts have millions of rows."""
    order = np.arange(rows)
    order.flags.writeable = False
    return order


def repack(packing: Packing, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each part of the layout, for uint8 [rows, bytes]. The last row fills up the last tile."""
    rows = np.pad(rows, ((0, -len(rows) % BLOCK_ROWS), (0, 0)), "edge")
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % packing.unit_bytes)))
    units = rows.reshape(len(rows), -1, packing.unit_bytes)
    bits = np.unpackbits(np.pad(units, ((0, 0), (0, 0), (0, 1))), axis=2, bitorder="little")
    parts = {}
    for name, bit_map in packing.bit_maps.items():
        sources = np.minimum(bit_map & NO_BIT, 8 * packing.unit_bytes)
        gathered = bits.take(sources, axis=2) ^ (bit_map >= INVERTED)
        chunks = np.packbits(gathered, axis=3, bitorder="little")
        tiles = chunks.reshape(len(rows) // BLOCK_ROWS, BLOCK_ROWS, -1, chunks.shape[3])
        parts[name] = np.ascontiguousarray(tiles.swapaxes(1, 2))
    return parts
