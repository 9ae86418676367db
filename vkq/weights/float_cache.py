"""NumPy matmuls with stored weights, and the capped cache of their float copies."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from vkq.variables import size_setting
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Matrix, Projection
from vkq.weights.transform import InputTransform, rotate

DEFAULT_CACHE_MB = 4096
SLICE_ELEMENTS = 1 << 20  # decoded at once, which bounds the temporaries

Owner = TypeVar("Owner", bound=Matrix | InputTransform)


def cache_cap() -> int:
    """The most bytes of float weights that one model keeps."""
    setting = size_setting("VKQ_NUMPY_CACHE_MB")
    return DEFAULT_CACHE_MB << 20 if setting is None else setting


class FloatCache:
    """Keeps matrices as float32 until the cap is reached, and decodes the rest at every use.

    Nothing is evicted: each step reads every matrix once, so eviction would only lose hits.
    """

    def __init__(self, cap: int) -> None:
        self._room = cap
        self._floats: dict[Matrix, np.ndarray] = {}

    def project(
        self, x: np.ndarray, projection: Projection, rows: range | None = None
    ) -> np.ndarray:
        """The outputs of these rows, which begin with a tile; or of all."""
        x, matrix, bias = projection.prepare(x), projection.matrix, projection.bias
        own = slice(rows.start, rows.stop) if rows else slice(None)
        if (floats := self.cached(matrix)) is not None:
            out = _product(x, floats[own])
        else:
            matrix = matrix.row_slice(rows.start, rows.stop) if rows else matrix
            out = np.empty((len(x), matrix.shape[0]), np.float32)
            for columns, part in row_slices(matrix):
                out[:, columns] = _product(x, part.to_float())
        return out if bias is None else out + bias[own]

    def copy_of(self, matrix: Matrix) -> Matrix:
        """The matrix, read out of its file. Its float copy, if any, goes with it."""
        copy = unmapped(matrix)
        if matrix in self._floats:
            self._floats[copy] = self._floats.pop(matrix)
        return copy

    def clear(self) -> None:
        self._floats.clear()

    def cached(self, matrix: Matrix) -> np.ndarray | None:
        """The matrix's float copy. It gets one now, if there is room."""
        size = 4 * matrix.shape[0] * matrix.shape[1]
        if matrix not in self._floats and size <= self._room:
            floats = np.empty(matrix.shape, np.float32)
            for rows, part in row_slices(matrix):
                floats[rows] = part.to_float()
            self._floats[matrix] = floats
            self._room -= size
        return self._floats.get(matrix)


def unmapped(owner: Owner) -> Owner:
    """A copy that owns its arrays. Those of a mapped file are the ones that are read-only."""
    values = {field.name: getattr(owner, field.name) for field in fields(owner)}
    arrays = {name: a for name, a in values.items() if isinstance(a, np.ndarray)}
    copies: dict[str, Any] = {name: a.copy() for name, a in arrays.items() if not a.flags.writeable}
    return replace(owner, **copies)


def _product(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if len(x) > 1:
        return x @ weights.T
    # As one dot product for each output, this stays on one thread. BLAS would spread it over
    # threads that spin for each other, which is ten times slower as soon as a core is busy.
    return (weights[:, None] @ x.T).reshape(1, -1)


def row_slices(matrix: Matrix) -> Iterator[tuple[slice, Matrix]]:
    rows, columns = matrix.shape
    at_once = max(1, SLICE_ELEMENTS // (columns * BLOCK_ROWS)) * BLOCK_ROWS
    for start in range(0, rows, at_once):
        yield slice(start, start + at_once), matrix.row_slice(start, start + at_once)


def look_up(table: Projection, tokens: np.ndarray, width: int) -> np.ndarray:
    """The table's rows with their rotation undone. At most their tiles are decoded."""
    if not isinstance(table.matrix, DeferredMatrix) and (own := table.take_rows(tokens)):
        out = own.matrix.to_float()
    else:
        out = np.empty((len(tokens), table.columns), np.float32)
        tiles, within = np.divmod(tokens, BLOCK_ROWS)
        for tile in np.unique(tiles).tolist():
            floats = table.matrix.row_slice(tile * BLOCK_ROWS, (tile + 1) * BLOCK_ROWS).to_float()
            out[tiles == tile] = floats[within[tiles == tile]]
    if table.transform.rotate:
        out = rotate(out.reshape(len(out), -1, table.width)).reshape(out.shape)
    return out[:, :width]
