"""Float weights, kept in the type that they were stored in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np


@dataclass(frozen=True, eq=False)
class DenseMatrix:
    data: np.ndarray  # float32, float16, or uint16 that holds bfloat16; often a mapped file
    order: np.ndarray | None = None  # row r is data[order[r]], which spares a copy of the file
    width: ClassVar[int] = 64  # columns in a block, once a backend has laid it out

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data if self.order is None else self.order), self.data.shape[1]

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.data.itemsize

    @property
    def layout(self) -> tuple[object, ...]:
        """The matrix's layout. Matrices can be stacked when theirs are equal."""
        return self.shape[1], self.data.dtype

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return (self.data,)

    def to_float(self) -> np.ndarray:
        return to_float32(self.row_slice(0, self.shape[0]).data)

    def row_slice(self, start: int, stop: int) -> "DenseMatrix":
        """These rows, stored in order."""
        rows = slice(start, stop)
        return DenseMatrix(self.data[rows if self.order is None else self.order[rows]])

    def take_rows(self, rows: np.ndarray) -> "DenseMatrix":
        return replace(self, order=rows if self.order is None else self.order[rows])

    def column_slice(self, start: int, stop: int) -> "DenseMatrix":
        return DenseMatrix(self.data[:, start:stop], self.order)


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedDense(DenseMatrix):
    """The rows of equal matrices, one after another, with no copy. `data` is the first matrix."""

    parts: tuple[np.ndarray, ...]
    order: np.ndarray

    @staticmethod
    def of(parts: Sequence[np.ndarray]) -> "JoinedDense":
        return JoinedDense(
            parts[0], order=np.arange(len(parts) * len(parts[0])), parts=tuple(parts)
        )

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.parts

    def row_slice(self, start: int, stop: int) -> DenseMatrix:
        owners, rows = np.divmod(self.order[start:stop], len(self.data))
        out = np.empty((len(rows), self.shape[1]), self.data.dtype)
        for owner in np.unique(owners).tolist():
            out[owners == owner] = self.parts[owner][rows[owners == owner]]
        return DenseMatrix(out)

    def column_slice(self, start: int, stop: int) -> DenseMatrix:
        return self.row_slice(0, self.shape[0]).column_slice(start, stop)


def to_float32(data: np.ndarray) -> np.ndarray:
    """The data as float32. NumPy has no bfloat16, so uint16 stands for it."""
    if data.dtype == np.uint16:
        return (data.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return np.asarray(data, np.float32)


def stack_dense(parts: Sequence[DenseMatrix]) -> DenseMatrix:
    return DenseMatrix(np.concatenate([part.data for part in parts]))
