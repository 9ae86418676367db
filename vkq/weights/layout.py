"""Lays a matrix out as shaders/include/weights.glsl reads it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NoReturn

import numpy as np

from vkq.errors import ModelError
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.dense import DenseMatrix
from vkq.weights.format import BFLOAT16, FLOAT16, MIXED, Format, Scales
from vkq.weights.modes import PLANES_BY_ID
from vkq.weights.packed import BLOCK_ROWS, WHOLE_ROW, PackedMatrix, ceil_div
from vkq.weights.projection import Matrix, Projection, converted, stack
from vkq.weights.raw import RawRows, repack
from vkq.weights.sq import SqMatrix


class Stack:
    """Projections seen as one matrix, of which only a run of rows exists at a time."""

    def __init__(self, projections: Sequence[Projection], interleave: bool) -> None:
        self._projections, self._interleave = projections, interleave
        self.rows = sum(p.rows for p in projections)
        self.form = format_of(*(p.matrix for p in projections))
        self.tile_planes = self._joined([_tile_planes(p.matrix) for p in projections], 1)
        self.raw = [raw for p in projections if (raw := raw_of(p.matrix))]  # of all, or of none
        self.bias = None
        if any(p.bias is not None for p in projections):
            biases = [np.zeros(p.rows) if p.bias is None else p.bias for p in projections]
            self.bias = self._joined(biases, BLOCK_ROWS).astype(np.float32)

    def arrays(self, start: int, stop: int) -> dict[str, np.ndarray]:
        if self.raw and not self.raw[0].tables:
            owners, stored, _ = self.raw_rows(start, stop)
            rows = np.stack([self.raw[i].data[row] for i, row in zip(owners, stored, strict=True)])
            packing = self.raw[0].packing
            parts = repack(packing, rows)
            floats = [parts[name].view("<f2") for name in parts if packing.holds_floats(name)]
            if not all(np.isfinite(array).all() for array in floats):
                self.name_damage()
            return parts
        part = stack(self._parts([p.matrix for p in self._projections], start, stop))
        if isinstance(part, PackedMatrix):
            return _packed_arrays(part, self.form)
        return {"planes": _dense_blocks(part, self.form, self._projections[0].name)}

    def tables(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """As `arrays`, but only those parts that a device cannot repack."""
        matrices: list[Matrix] = [
            DeferredMatrix.converted_by((len(raw.order), raw.columns), raw.tables)
            for raw in self.raw
            if raw.tables
        ]
        part = stack(self._parts(matrices, start, stop))
        assert isinstance(part, PackedMatrix)
        return {name: a for name, a in _packed_arrays(part, self.form).items() if name != "planes"}

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        """For each of these rows: which of `raw` holds it, in which row, and from which bit."""
        return self._raw_rows[:, start:stop]

    def name_damage(self) -> NoReturn:
        """Raises the error for a scale that is not finite. The host's scan names its tensor."""
        for projection in self._projections:
            converted(projection.matrix.row_slice(0, 1))
        raise ModelError(f"tensor {self._projections[0].name} changed as it was read: try again")

    @cached_property
    def _raw_rows(self) -> np.ndarray:
        table = np.empty((3, self.rows), np.int32)
        if self._interleave:
            parts = list(table.reshape(3, -1, len(self.raw), BLOCK_ROWS).transpose(2, 0, 1, 3))
        else:
            parts = np.split(table, np.cumsum([len(raw.order) for raw in self.raw[:-1]], 0, int), 1)
        for index, (raw, part) in enumerate(zip(self.raw, parts, strict=True)):
            part[0], part[1] = index, raw.order.reshape(part.shape[1:])
            part[2] = 0 if raw.shifts is None else raw.shifts.reshape(part.shape[1:])
        return table

    def _parts(self, matrices: Sequence[Matrix], start: int, stop: int) -> list[Matrix]:
        if self._interleave:
            start, stop = start // len(matrices), stop // len(matrices)
            bands = [converted(matrix.row_slice(start, stop)) for matrix in matrices]
            tops = range(0, stop - start, BLOCK_ROWS)
            return [band.row_slice(top, top + BLOCK_ROWS) for top in tops for band in bands]
        firsts = accumulate((matrix.shape[0] for matrix in matrices), initial=0)
        return [
            matrix.row_slice(max(start - first, 0), stop - first)
            for matrix, first in zip(matrices, firsts, strict=False)
            if start - matrix.shape[0] < first < stop
        ]

    def _joined(self, vectors: Sequence[np.ndarray], per_tile: int) -> np.ndarray:
        if self._interleave:
            return np.hstack([vector.reshape(-1, per_tile) for vector in vectors]).ravel()
        return np.concatenate(vectors)


def raw_of(matrix: Matrix) -> RawRows | None:
    return matrix.raw if isinstance(matrix, DeferredMatrix) else None


def format_of(first: Matrix, *others: Matrix) -> Format:
    """The format of these matrices stacked."""
    if raw := raw_of(first):
        return raw.format
    matrix = first.first_row() if isinstance(first, DeferredMatrix) else first
    columns, width = matrix.shape[1], matrix.width
    if isinstance(matrix, DenseMatrix):
        mode = BFLOAT16 if matrix.data.dtype == np.uint16 else FLOAT16
        return Format(columns, width, width, mode, min_planes=8, max_planes=8)
    low_bit = [part for part in (matrix, *others) if not isinstance(part, DenseMatrix)]
    modes = {mode for part in low_bit for mode in part.modes_used}
    planes = [mode.planes for mode in modes]
    form = Format(
        columns,
        width,
        group=matrix.group or width,
        mode=matrix.modes_used[0].id if len(modes) == 1 else MIXED,
        min_planes=min(planes),
        max_planes=max(planes),
        scales=Scales(0 if matrix.scales is None else matrix.scales.itemsize // 2),
        row_scale=matrix.group == WHOLE_ROW,
        offsets=matrix.offsets is not None or matrix.centers is not None,
        zero_points=matrix.centers is not None,
        center=float(matrix.center) if matrix.centers is None else 0.0,
        all_bipolar=all(mode.step == 2 for mode in modes),
    )
    if not isinstance(matrix, SqMatrix):
        return form
    span = max(matrix.sq.bank, 32)  # a kernel need not know of banks within a word
    highs = matrix.sq.highs_in(span)
    return replace(form, high_bits=matrix.sq.high_bits, span=span, span_highs=highs)


def _tile_planes(matrix: Matrix) -> np.ndarray:
    """The number of planes in each tile."""
    if isinstance(matrix, DenseMatrix):
        rows, columns = matrix.shape
        return np.full(ceil_div(rows, BLOCK_ROWS), 8 * ceil_div(columns, matrix.width))
    if raw := raw_of(matrix):
        return np.full(len(matrix.modes), raw.format.blocks * raw.format.stored_planes)
    return PLANES_BY_ID[matrix.modes].sum(1)


def _packed_arrays(matrix: PackedMatrix, form: Format) -> dict[str, np.ndarray]:
    arrays = {"planes": matrix.words}
    offsets = matrix.offsets
    if matrix.centers is not None and matrix.scales is not None:
        offsets = matrix.centers.astype(matrix.scales.dtype)
    for name, table in ("scales", matrix.scales), ("offsets", offsets):
        if table is not None:
            arrays[name] = _by_block(table, 1 if form.row_scale else form.groups)
    if isinstance(matrix, SqMatrix):
        at_once = math.gcd(form.high_words, 4)  # the widest load that divides them
        arrays["highs"] = _by_block(matrix.highs.reshape(matrix.shape[0], -1), at_once)
        arrays["ratios"] = _by_block(matrix.ratios, 1)
    if form.mode == MIXED:
        arrays["map"] = (matrix.first_planes[:-1] << 4 | matrix.modes.ravel()).astype(np.uint32)
    return arrays


def _by_block(table: np.ndarray, span: int) -> np.ndarray:
    """[rows, columns] to [tiles, runs of `span` columns, 32 rows, span], padded with zeros."""
    padding = (0, -table.shape[0] % BLOCK_ROWS), (0, -table.shape[1] % span)
    if padding != ((0, 0), (0, 0)):
        table = np.pad(table, padding)
    tiles = table.reshape(-1, BLOCK_ROWS, table.shape[1] // span, span)
    return np.ascontiguousarray(tiles.swapaxes(1, 2))


def _dense_blocks(matrix: DenseMatrix, form: Format, name: str) -> np.ndarray:
    data = matrix.data
    if data.dtype == np.float32:
        if (largest := max(data.max(), -data.min())) > np.finfo(np.float16).max:
            raise ModelError(f"{name} holds {largest:g}, too large for 16 bits: quantize the model")
        data = data.astype(np.float16)
    if form.columns % form.width:
        data = np.pad(data, ((0, 0), (0, -form.columns % form.width)))
    return _by_block(data, 8)
