"""A linear layer's weights: a matrix, the transform of its input, and a bias."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vkq.arrays import Array
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.dense import DenseMatrix, JoinedDense, stack_dense
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix, stack_packed
from vkq.weights.sq import SqMatrix
from vkq.weights.transform import FLOAT_ACTIVATIONS, InputTransform

ACT_GROUP = 32

LowBitMatrix = PackedMatrix | DeferredMatrix
Matrix = LowBitMatrix | DenseMatrix
DensePrecision = Literal["fp32", "tf32", "fp16"]


@dataclass(frozen=True, eq=False)
class Projection:
    """y = transform(x) @ matrix.T + bias.

    A rotated or SQ matrix is whole blocks wide, so it may have more columns than x: the rest read
    zero. A dense matrix takes float activations.
    """

    name: str
    matrix: Matrix
    transform: InputTransform = InputTransform(FLOAT_ACTIVATIONS)
    bias: np.ndarray | None = None  # float32 [rows]
    precision: DensePrecision = "fp16"  # of a dense matrix's product, where there is a choice
    keeps_floats: bool = False  # it is small, and rounding it would cost much: a router

    @property
    def rows(self) -> int:
        return self.matrix.shape[0]

    @property
    def columns(self) -> int:
        return self.matrix.shape[1]

    @property
    def width(self) -> int:
        """Columns in a block: the span of a rotation."""
        return self.matrix.width

    @property
    def act_group(self) -> int:
        """The columns that share an activation scale, if fewer than a block; or else 0.

        A rotation evens out a block. Without one, an outlier would cost all its columns precision.
        """
        transform, matrix = self.transform, self.matrix
        if isinstance(matrix, DenseMatrix) or transform.rotate or transform.token_scale:
            return 0
        return ACT_GROUP if transform.act_bits == 8 and 0 < matrix.group <= ACT_GROUP else 0

    def take_rows(self, rows: np.ndarray) -> "Projection | None":
        """The projection to these outputs, or None if it would put two modes in one block."""
        if isinstance(self.matrix, PackedMatrix) and not self.matrix.can_take_rows(rows):
            return None
        bias = None if self.bias is None else self.bias[rows]
        return replace(self, matrix=self.matrix.take_rows(rows), bias=bias)

    def prepare(self, x: Array) -> Array:
        """The float32 [tokens, columns] that the matrix multiplies."""
        return self.transform.apply(x, self.columns, self.act_group or self.width)


def has_mode(matrix: Matrix, mode: Mode) -> bool:
    """Whether the matrix is in this mode.

    Modes with as many levels, such as quaternary and bipolar2, hold the same weights.
    """
    if isinstance(matrix, DenseMatrix | SqMatrix):
        return False
    return {each.levels for each in matrix.modes_used} == {mode.levels}


def converted(matrix: Matrix) -> PackedMatrix | DenseMatrix:
    """The same weights, with all their rows at hand and in order."""
    if isinstance(matrix, DeferredMatrix):
        return matrix.packed()
    if isinstance(matrix, DenseMatrix) and matrix.order is not None:
        return matrix.row_slice(0, matrix.shape[0])
    return matrix


def stack(matrices: Sequence[Matrix]) -> PackedMatrix | DenseMatrix:
    """One matrix with the rows of all. Their layouts are equal."""
    parts = [converted(matrix) for matrix in matrices]
    if len(parts) == 1:
        return parts[0]
    packed = [part for part in parts if isinstance(part, PackedMatrix)]
    dense = [part for part in parts if isinstance(part, DenseMatrix)]
    return stack_packed(packed) if packed else stack_dense(dense)


def joined(matrices: Sequence[Matrix]) -> Matrix | None:
    """As `stack`, but with no copy, for whole tiles of one shape. None if their formats differ."""
    first, rows = matrices[0], matrices[0].shape[0]
    if any(matrix.layout != first.layout for matrix in matrices):
        return None
    if isinstance(first, DenseMatrix):
        return JoinedDense.of([m.data for m in matrices if isinstance(m, DenseMatrix)])
    if len({mode for m in matrices if isinstance(m, LowBitMatrix) for mode in m.modes_used}) > 1:
        return None

    def convert(start: int, stop: int) -> PackedMatrix:
        tops = range(start // rows * rows, stop, rows)
        part = stack([matrices[t // rows].row_slice(max(start - t, 0), stop - t) for t in tops])
        assert isinstance(part, PackedMatrix)
        return part

    return DeferredMatrix.converted_by((len(matrices) * rows, first.shape[1]), convert)


def stored_bytes(projections: Iterable[Projection]) -> int:
    """The projections' stored size. A vector that several transforms share counts once."""
    sizes: dict[int, int] = {}
    for projection in projections:
        parts = (projection.matrix, *projection.transform.counted_vectors)
        sizes |= {id(part): part.nbytes for part in parts}
    return sum(sizes.values())
