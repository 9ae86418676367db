"""NumPy's answer for part of a matmul, which is checked before it is timed."""

from dataclasses import replace

import numpy as np

from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Projection
from vkq.weights.transform import FLOAT_ACTIVATIONS

_TOLERANCE = 2e-3  # a few activations round the other way on another device


def checked_rows(projection: Projection, x: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The first and last tiles of rows and a few between, and the right outputs for them.

    Where a kernel may keep the activations as f16, there are two.
    """
    tiles = np.unique(np.linspace(0, (projection.rows - 1) // BLOCK_ROWS, 8).astype(int))
    parts = [projection.matrix.row_slice(t * BLOCK_ROWS, (t + 1) * BLOCK_ROWS) for t in tiles]
    rows = (tiles[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
    inputs = [projection.prepare(x)]
    if projection.act_group:
        unrounded = replace(projection.transform, act_bits=FLOAT_ACTIVATIONS)
        inputs.append(replace(projection, transform=unrounded).prepare(x))
    weights = np.concatenate([part.to_float() for part in parts])
    return rows[rows < projection.rows], [one @ weights.T for one in inputs]


def is_close(got: np.ndarray, *answers: np.ndarray) -> bool:
    """Whether it is near any of them."""
    return any(np.linalg.norm(got - one) <= _TOLERANCE * np.linalg.norm(one) for one in answers)
