"""Converts a file's codes and its scales apart, so that a device can take over the codes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vkq.weights.layout import format_of
from vkq.weights.modes import TERNARY, Mode
from vkq.weights.pack import pack_codes
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix, ceil_div
from vkq.weights.raw import INVERTED, NO_BIT, Packing, RawRows


@dataclass(frozen=True)
class Converter:
    """A `Convert` for a DeferredMatrix. Both functions take the start and the stop of some rows."""

    columns: int
    mode: Mode
    width: int
    codes: Callable[[int, int], np.ndarray]  # uint8 [rows, columns]
    tables: Callable[[int, int], dict[str, Any]]  # the rest, as fields of a PackedMatrix

    def __call__(self, start: int, stop: int) -> PackedMatrix:
        packed = pack_codes(self.codes(start, stop), self.mode, self.width)
        return replace(packed, **self.tables(start, stop))

    def without_planes(self, start: int, stop: int) -> PackedMatrix:
        grid = ceil_div(stop - start, BLOCK_ROWS), ceil_div(self.columns, self.width)
        modes, words = np.full(grid, self.mode.id, np.uint8), np.empty(0, np.uint32)
        shape = stop - start, self.columns
        return PackedMatrix(shape, self.width, modes, words, **self.tables(start, stop))

    def raw(
        self, name: str, places: np.ndarray, unit_bytes: int, data: np.ndarray, **rows: Any
    ) -> RawRows:
        """Describes the codes to a device. `rows` are further fields of the result.

        For each column of a unit, `places` has the lowest bit of its code; the others follow that.
        """
        bits = places[:, None] + np.arange(self.mode.planes)
        bits = np.pad(bits, ((0, -len(bits) % self.width), (0, 0)), constant_values=NO_BIT)
        if self.mode is TERNARY:  # as `to_planes` makes a sign and a mask
            bits = bits[:, ::-1] + [0, INVERTED]
        by_quad = bits.reshape(-1, self.width // 32, 8, 4, self.mode.planes)
        planes = by_quad.transpose(0, 4, 1, 3, 2).reshape(-1, self.width).astype(np.uint32)
        unit = replace(format_of(self.without_planes(0, 1)), columns=len(bits))
        packing = Packing(name, unit, unit_bytes, {"planes": planes})
        return RawRows(packing, self.columns, data, tables=self.without_planes, **rows)
