"""Low-bit weights that stay in their file until a backend asks for their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vkq.weights.modes import MODES, Mode
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix, ceil_div, round_up, rows_from, stack_packed
from vkq.weights.raw import RawRows

# Packs the rows from a multiple of 32 up to any row, always in the same layout and the same mode.
Convert = Callable[[int, int], PackedMatrix]

_WEIGHTS_AT_ONCE = 1 << 19  # keeps a conversion's temporaries in the CPU's cache


@dataclass(frozen=True, eq=False)
class DeferredMatrix:
    """Stands for a PackedMatrix of one mode, and holds none of its rows.

    `scan` is called once, when more than the shape is first wanted. It refuses damaged weights,
    and settles whatever part of the layout depends on them.
    """

    shape: tuple[int, int]
    scan: Callable[[], Convert]
    find_raw: Callable[[], RawRows | None] = lambda: None

    @staticmethod
    def converted_by(shape: tuple[int, int], convert: Convert) -> "DeferredMatrix":
        """Makes one that needs no scan."""
        return DeferredMatrix(shape, lambda: convert)

    @cached_property
    def raw(self) -> RawRows | None:
        """The file's own bytes, if a device can repack them."""
        return self.find_raw()

    @cached_property
    def _convert(self) -> Convert:
        return self.scan()

    def first_row(self) -> PackedMatrix:
        """The first row, which shows the layout of all on the host."""
        return self._convert(0, 1)

    @cached_property
    def width(self) -> int:
        return (self.raw.format if self.raw else self.first_row()).width

    @cached_property
    def group(self) -> int:
        return (self.raw.format if self.raw else self.first_row()).group

    @cached_property
    def layout(self) -> tuple[object, ...]:
        return (self.raw.format, self.raw.packing.name) if self.raw else self.first_row().layout

    @cached_property
    def modes_used(self) -> tuple[Mode, ...]:
        return (MODES[self.raw.format.mode],) if self.raw else self.first_row().modes_used

    @property
    def modes(self) -> np.ndarray:
        grid = ceil_div(self.shape[0], BLOCK_ROWS), ceil_div(self.shape[1], self.width)
        return np.full(grid, self.modes_used[0].id, np.uint8)

    @cached_property
    def nbytes(self) -> int:
        if self.raw:
            return self.raw.format.tile_bytes() * ceil_div(self.shape[0], BLOCK_ROWS)
        row, rows = self.first_row(), self.shape[0]
        tile = row.words.nbytes
        return tile * ceil_div(rows, BLOCK_ROWS) + (row.nbytes - tile) * rows

    def packed(self) -> PackedMatrix:
        """Converts every row, at every call."""
        return stack_packed([self._convert(run.start, run.stop) for run in row_runs(*self.shape)])

    def as_saved(self) -> "DeferredMatrix":
        """The same weights, with the size that they have in a saved model."""
        return DeferredMatrix(self.shape, lambda: self._convert)

    def to_float(self) -> np.ndarray:
        return self.packed().to_float()

    def row_slice(self, start: int, stop: int) -> "DeferredMatrix":
        """These rows, still deferred. `start` is a multiple of 32."""

        def convert(first: int, last: int) -> PackedMatrix:
            return self._convert(start + first, start + last)

        shape = min(stop, self.shape[0]) - start, self.shape[1]
        return DeferredMatrix(
            shape, lambda: convert, lambda: self.raw and self.raw.row_slice(start, stop)
        )

    def take_rows(self, rows: np.ndarray) -> "DeferredMatrix":
        """These rows, still deferred."""

        def convert(first: int, last: int) -> PackedMatrix:
            return rows_from(self._convert, rows[first:last])

        shape = len(rows), self.shape[1]
        return DeferredMatrix(shape, lambda: convert, lambda: self.raw and self.raw.take_rows(rows))

    def column_slice(self, start: int, stop: int) -> "PackedMatrix | DeferredMatrix":
        whole = start == 0 and stop >= self.shape[1]
        return self if whole else self.packed().column_slice(start, stop)


def stack_raw(parts: Sequence[DeferredMatrix]) -> DeferredMatrix:
    """Copies the bytes of all into one matrix. Their layouts are equal, and wholly in `raw`."""
    raws = [part.raw for part in parts if part.raw]
    data = np.concatenate([raw.data[raw.order] for raw in raws])
    joined = replace(raws[0], data=data, order=np.arange(len(data)))

    def scan() -> Convert:
        packed = [part.packed() for part in parts]
        return stack_packed(packed).row_slice

    return DeferredMatrix((len(data), joined.columns), scan, lambda: joined)


def row_runs(rows: int, columns: int) -> list[slice]:
    """Runs of whole tiles of rows, each small enough to work on at once."""
    at_once = round_up(max(1, _WEIGHTS_AT_ONCE // columns), BLOCK_ROWS)
    return [slice(start, min(start + at_once, rows)) for start in range(0, rows, at_once)]
