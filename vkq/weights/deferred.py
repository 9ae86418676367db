"""Low-bit weights that stay in their file until a backend asks for their rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vkq.weights.modes import Mode
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix, ceil_div, round_up, stack_packed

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

    @cached_property
    def _convert(self) -> Convert:
        return self.scan()

    def first_row(self) -> PackedMatrix:
        """It shows the layout of all."""
        return self._convert(0, 1)

    @cached_property
    def width(self) -> int:
        return self.first_row().width

    @cached_property
    def layout(self) -> tuple[object, ...]:
        return self.first_row().layout

    @cached_property
    def modes_used(self) -> tuple[Mode, ...]:
        return self.first_row().modes_used

    @property
    def modes(self) -> np.ndarray:
        grid = ceil_div(self.shape[0], BLOCK_ROWS), ceil_div(self.shape[1], self.width)
        return np.full(grid, self.modes_used[0].id, np.uint8)

    @cached_property
    def nbytes(self) -> int:
        row, rows = self.first_row(), self.shape[0]
        tile = row.words.nbytes
        return tile * ceil_div(rows, BLOCK_ROWS) + (row.nbytes - tile) * rows

    def packed(self) -> PackedMatrix:
        """Converts every row, at every call."""
        return stack_packed([self._convert(run.start, run.stop) for run in row_runs(*self.shape)])

    def to_float(self) -> np.ndarray:
        return self.packed().to_float()

    def row_slice(self, start: int, stop: int) -> "DeferredMatrix":
        """These rows, still deferred. `start` is a multiple of 32."""

        def convert(first: int, last: int) -> PackedMatrix:
            return self._convert(start + first, start + last)

        return DeferredMatrix((min(stop, self.shape[0]) - start, self.shape[1]), lambda: convert)

    def column_slice(self, start: int, stop: int) -> PackedMatrix:
        return self.packed().column_slice(start, stop)


def row_runs(rows: int, columns: int) -> list[slice]:
    """Whole tiles, few enough to work on at once."""
    at_once = round_up(max(1, _WEIGHTS_AT_ONCE // columns), BLOCK_ROWS)
    return [slice(start, min(start + at_once, rows)) for start in range(0, rows, at_once)]
