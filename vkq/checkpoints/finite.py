"""Finds NaN and infinity in stored weights, about as fast as memory can be read."""

from collections.abc import Iterable

import numpy as np

from vkq.errors import ModelError
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection

_INFINITY = {"float32": 0x7F80_0000, "float16": 0x7C00, "uint16": 0x7F80}  # uint16 is bfloat16
_AT_ONCE = 1 << 17  # so that the second pass finds the slice in the CPU's cache


def require_finite(name: str, array: np.ndarray) -> None:
    """Refuses NaN and infinity.

    As integers, floats of one sign sort by size, with infinity and NaN last.
    """
    size, infinity = array.itemsize, _INFINITY[array.dtype.name]
    bits, minus = array.ravel("K").view(f"u{size}"), 1 << (8 * size - 1)
    for start in range(0, bits.size, _AT_ONCE):
        part = bits[start : start + _AT_ONCE]
        if part.view(f"i{size}").max() >= infinity or part.max() >= minus + infinity:
            raise ModelError(f"tensor {name} holds NaN or infinity: get an undamaged checkpoint")


def require_finite_weights(projections: Iterable[Projection]) -> None:
    for projection in projections:
        matrix = projection.matrix
        if isinstance(matrix, DeferredMatrix):
            if matrix.raw:  # its scales have been scanned, or are checked as they are repacked
                continue
            matrix = matrix.first_row()  # this runs its scan, which checks the other rows
        floats = (
            matrix.arrays if isinstance(matrix, DenseMatrix) else [matrix.scales, matrix.offsets]
        )
        for array in floats:
            if array is not None:
                require_finite(projection.name, array)
