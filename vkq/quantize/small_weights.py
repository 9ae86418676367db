"""Very small weights, for which f16 has too few digits: as scales, or as a GPU's float weights.

They are lifted: multiplied by a power of two, by which the smoothing then divides their input. That
is exact, and takes no bit of the budget.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vkq.graph.graph import Graph
from vkq.graph.ops import Embed
from vkq.quantize.matrices import slices
from vkq.weights.dense import DenseMatrix, to_float32
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

SMALL = 2.0**-8  # a row with no larger weight has 8-bit scales that are deep in f16's subnormals
_SMALL_FLOAT = 2.0**-11  # below this, most of a row is subnormal itself
_LEAST_NORMAL = 2.0**-14
_TOP_EXPONENT = 7  # of a lifted matrix. Smoothing and rotation may add 8 more, and f16 ends at 16.
_MAX_LIFT = 40  # the input's squares must not underflow
_MAX_SHORTFALL = 12  # of a matrix that shares a larger one's lift, so that the two can be stacked
_SAMPLE_ROWS = 8


def row_sizes(projection: Projection) -> np.ndarray:
    """The largest magnitude in each row that is not all zeros."""
    sizes = np.concatenate([np.abs(weights).max(1) for weights in slices(projection)])
    return sizes[sizes > 0]


def lifts_for(projections: Sequence[Projection], exact: bool) -> list[int]:
    """The exponent for each of the matrices that read one input. It is 0 unless a row is small.

    `exact` weights are binary or ternary and stay so: their scales are as large as they are.
    """
    sizes = [row_sizes(projection) for projection in projections]
    if not any((each < (_LEAST_NORMAL if exact else SMALL)).any() for each in sizes):
        return [0] * len(sizes)
    most = [lift_for(each) for each in sizes]
    shared = min(lift for lift, each in zip(most, sizes, strict=True) if each.size)
    return [lift if lift > shared + _MAX_SHORTFALL else shared for lift in most]


def lift_for(sizes: np.ndarray) -> int:
    """The exponent that takes the largest of these magnitudes to the top."""
    exponent = math.frexp(float(sizes.max(initial=0)))[1]
    return min(max(_TOP_EXPONENT - exponent, 0), _MAX_LIFT)


def lifting(transform: InputTransform, lift: int, inputs: int) -> InputTransform:
    """The transform for weights that are 2 ** `lift` times larger."""
    if not lift:
        return transform
    smoothing = np.ones(inputs) if transform.smoothing is None else transform.smoothing
    return replace(transform, smoothing=smoothing.astype(np.float32) * np.float32(2.0**-lift))


def lift_float_weights(graph: Graph) -> Graph:
    """Lifts the float matrices that are small throughout. A table has no input to divide."""
    tables = {op.table for op in graph.embedding.find(Embed)}

    def lifted(projection: Projection) -> Projection:
        matrix = projection.matrix
        if not isinstance(matrix, DenseMatrix) or projection in tables:
            return projection
        sample = to_float32(matrix.data[:: max(len(matrix.data) // _SAMPLE_ROWS, 1)])
        if not 0 < np.abs(sample).max() < _SMALL_FLOAT:
            return projection
        lift = lift_for(row_sizes(projection))
        data = matrix.to_float() * np.float32(2.0**lift)
        if matrix.data.dtype == np.uint16:
            data = data.view(np.uint32) >> np.uint32(16)
        matrix = DenseMatrix(data.astype(matrix.data.dtype))
        transform = lifting(projection.transform, lift, projection.columns)
        return replace(projection, matrix=matrix, transform=transform)

    return graph.map_projections(lifted)
