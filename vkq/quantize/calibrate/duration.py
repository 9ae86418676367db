"""A rough estimate of how long calibration takes on this CPU."""

import timeit

import numpy as np

from vkq.graph.graph import Graph
from vkq.graph.ops import ExpertMatmul, Linear
from vkq.quantize.calibrate.blocks import width_of

_PROBE = 768  # the size of the matrices whose product is timed
_ONE_CORE_SECONDS = 1.1e-6  # for each weight, of the work that is not matmuls
# Matmuls' operations for each weight and token, as fitted to timed runs.
_FITTING, _LEARNING, _SAMPLING = 12, 18, 8


def cpu_seconds(graph: Graph, tokens: int, learn: bool, sample: bool) -> float:
    square = np.ones((_PROBE, _PROBE), np.float32)
    rate = 2 * _PROBE**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3))
    ops = graph.body.find(Linear)
    weights = sum(op.projection.rows * op.input_width for op in ops)
    used = sum(op.out.width * op.input_width for op in ops)  # by one token
    operations = (_FITTING + _LEARNING * learn + _SAMPLING * sample) * used * tokens
    for group in (group for layer in graph.layers for group in layer.input_groups):
        first, width = group[0], width_of(group)
        factors = first.experts.count if isinstance(first, ExpertMatmul) else 1
        operations += (8 * sum(op.projection.rows for op in group) + 3 * factors * width) * width**2
    return operations / rate + weights * _ONE_CORE_SECONDS


def in_words(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:.0f} hours"
