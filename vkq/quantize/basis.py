"""Moves weights into the basis of an input transform, and back."""

from collections.abc import Iterator

import numpy as np

from vkq import arrays
from vkq.arrays import Array, like
from vkq.weights.packed import BLOCK_ROWS, round_up
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform, rotate

_WEIGHTS_AT_ONCE = 1 << 20


def in_basis(weights: Array, transform: InputTransform, width: int) -> Array:
    """The weights that give the same output for a transformed input, in whole blocks."""
    if transform.smoothing is not None:
        weights = weights / like(weights, transform.smoothing)
    if transform.permutation is not None:
        weights = arrays.take(weights, transform.permutation, 1)
    weights = arrays.pad_columns(weights, round_up(weights.shape[1], width))
    if transform.rotate:
        weights = rotate(weights.reshape(len(weights), -1, width)).reshape(weights.shape)
    return weights


def out_of_basis(weights: np.ndarray, transform: InputTransform, width: int) -> np.ndarray:
    """The inverse of `in_basis`. Padding stays where no vector tells the width of the input."""
    if transform.rotate:
        weights = rotate(weights.reshape(len(weights), -1, width)).reshape(weights.shape)
    if transform.permutation is not None:
        weights = weights.take(np.argsort(transform.permutation), 1)
    if transform.smoothing is not None:
        weights = weights[:, : len(transform.smoothing)] * transform.smoothing
    return weights


def float_slices(projection: Projection, inputs: int) -> Iterator[np.ndarray]:
    """The float weights of the untransformed input, in slices that depend only on its shape."""
    rows = round_up(max(1, _WEIGHTS_AT_ONCE // inputs), BLOCK_ROWS)
    for start in range(0, projection.rows, rows):
        weights = projection.matrix.row_slice(start, start + rows).to_float()
        yield out_of_basis(weights, projection.transform, projection.width)[:, :inputs]


def float_weights(projection: Projection, inputs: int) -> np.ndarray:
    return np.concatenate(list(float_slices(projection, inputs)))
