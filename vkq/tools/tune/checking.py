"""NumPy's answer for part of a matmul, which is checked before it is timed."""

import numpy as np

from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Projection

_TOLERANCE = 2e-3  # a few activations round the other way on another device


def checked_rows(projection: Projection, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last tiles of rows and a few between, and the outputs of those rows."""
    tiles = np.unique(np.linspace(0, (projection.rows - 1) // BLOCK_ROWS, 8).astype(int))
    parts = [projection.matrix.row_slice(t * BLOCK_ROWS, (t + 1) * BLOCK_ROWS) for t in tiles]
    rows = (tiles[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
    transformed = projection.transform.apply(x, projection.columns, projection.width)
    wanted = transformed @ np.concatenate([part.to_float() for part in parts]).T
    return rows[rows < projection.rows], wanted


def is_close(got: np.ndarray, wanted: np.ndarray) -> bool:
    return bool(np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted))
