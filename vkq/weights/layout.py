"""Lays a matrix out as shaders/include/weights.glsl reads it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from vkq.errors import ModelError
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.dense import DenseMatrix
from vkq.weights.modes import PLANES_BY_ID
from vkq.weights.packed import BLOCK_ROWS, WHOLE_ROW, PackedMatrix, ceil_div
from vkq.weights.projection import Matrix, Projection, converted, stack
from vkq.weights.sq import SqMatrix

MIXED, FLOAT16, BFLOAT16 = 11, 12, 13


@dataclass(frozen=True)
class Format:
    """The constants that specialize a kernel for a matrix."""

    columns: int
    width: int
    group: int
    mode: int
    min_planes: int
    max_planes: int
    scales: int = 0  # none, f16 or f32
    row_scale: bool = False
    offsets: bool = False
    zero_points: bool = False  # the offsets are integers that the scale multiplies
    center: float = 0.0
    high_bits: int = 0  # of SQ-format, which keeps `span_highs` in each `span` columns of a row
    span: int = 32
    span_highs: int = 0
    all_bipolar: bool = False  # no block is ternary or quaternary

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def groups(self) -> int:
        return self.width // self.group

    @property
    def high_words(self) -> int:
        """For one row of a block."""
        return ceil_div(self.width // self.span * self.span_highs * self.high_bits, 32)

    def constants(self) -> dict[str, int | float]:
        return {name.upper(): value for name, value in vars(self).items()}


class Stack:
    """Projections seen as one matrix, of which only a run of rows exists at a time."""

    def __init__(self, projections: Sequence[Projection], interleave: bool) -> None:
        self._projections, self._interleave = projections, interleave
        self.rows = sum(p.rows for p in projections)
        self.form = format_of(*(p.matrix for p in projections))
        self.tile_planes = self._joined([_tile_planes(p.matrix) for p in projections], 1)
        self.bias = None
        if any(p.bias is not None for p in projections):
            biases = [np.zeros(p.rows) if p.bias is None else p.bias for p in projections]
            self.bias = self._joined(biases, BLOCK_ROWS).astype(np.float32)

    def arrays(self, start: int, stop: int) -> dict[str, np.ndarray]:
        part = stack(self._parts(start, stop))
        if isinstance(part, PackedMatrix):
            return _packed_arrays(part, self.form)
        return {"planes": _dense_blocks(part, self.form, self._projections[0].name)}

    def _parts(self, start: int, stop: int) -> list[Matrix]:
        matrices = [p.matrix for p in self._projections]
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


def format_of(first: Matrix, *others: Matrix) -> Format:
    """Of these matrices stacked."""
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
        scales=0 if matrix.scales is None else matrix.scales.itemsize // 2,
        row_scale=matrix.group == WHOLE_ROW,
        offsets=matrix.offsets is not None or matrix.centers is not None,
        zero_points=matrix.centers is not None,
        center=float(matrix.center),
        all_bipolar=all(mode.step == 2 for mode in modes),
    )
    if not isinstance(matrix, SqMatrix):
        return form
    span = max(matrix.sq.bank, 32)  # a kernel need not know of banks within a word
    highs = matrix.sq.highs_in(span)
    return replace(form, high_bits=matrix.sq.high_bits, span=span, span_highs=highs)


def strip_bytes(form: Format) -> int:
    """Of one row of one plane of a block."""
    return 16 if form.mode in (FLOAT16, BFLOAT16) else form.width // 8


def _tile_planes(matrix: Matrix) -> np.ndarray:
    """The number of planes in each tile."""
    if isinstance(matrix, DenseMatrix):
        rows, columns = matrix.shape
        return np.full(ceil_div(rows, BLOCK_ROWS), 8 * ceil_div(columns, matrix.width))
    return PLANES_BY_ID[matrix.modes].sum(1)


def tile_table_bytes(form: Format) -> dict[str, int]:
    """What each tile has besides its planes. The shader finds the first two by their order."""
    table = 2 * form.scales * BLOCK_ROWS * (1 if form.row_scale else form.blocks * form.groups)
    strips = BLOCK_ROWS * form.blocks * (form.high_bits > 0)
    sizes = {"highs": 4 * form.high_words * strips, "ratios": strips}
    sizes |= {"scales": table, "offsets": table * form.offsets}
    sizes["map"] = 4 * form.blocks * (form.mode == MIXED)
    return {name: size for name, size in sizes.items() if size}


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
