"""Moves size between a matrix's columns and its inputs, judging both from the weights alone.

After a rotation, a block's rounding error reaches the output in proportion to |w / s| * |x * s|,
for columns of sizes w, inputs of sizes x and smoothing s. That is least at s = sqrt(w / x).
"""

import numpy as np

from vkq.graph.graph import Block, InputGroup
from vkq.graph.ops import Attention, Binary, Matmul, Norm, StoreKV, Unary, Value
from vkq.quantize.matrices import slices

_LIMIT = 16  # the sizes are estimates, and a dead column has size zero


def smoothing_for(group: InputGroup, block: Block) -> np.ndarray:
    """One smoothing vector for the matmuls of this block that read the same input."""
    inputs = _value_sizes(group[0].inputs[0], block).reshape(-1, group[0].input_width).mean(0)
    ratios = _floored(_column_sizes(group)) / _floored(inputs)
    return np.sqrt(ratios / np.median(ratios)).clip(1 / _LIMIT, _LIMIT).astype(np.float32)


def _floored(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes, max(sizes.mean() / _LIMIT**2, 1e-30))


def _column_sizes(group: InputGroup) -> np.ndarray:
    """The relative size of each column. A matrix counts by its rows, not by its overall size."""
    total = np.zeros(group[0].input_width)
    for projection in (op.projection for op in group):
        parts = [np.einsum("ij,ij->j", w, w, dtype=np.float64) for w in slices(projection)]
        energy = np.sum(parts, 0)
        total += projection.rows * energy / (energy.sum() or 1)
    return np.sqrt(total)


def _value_sizes(value: Value, block: Block) -> np.ndarray:
    """The relative sizes of a value's elements, from the ops that write it."""
    match block.writers.get(value):
        case Matmul() as op:
            return _row_sizes(op, block)
        case Attention(inputs=(_, _, values), cache=cache) as op:
            by_head = _value_sizes(values, block).reshape(cache.kv_heads, -1)
            return by_head.repeat(op.heads // cache.kv_heads, 0).ravel()
        case Unary(inputs=(x,)) | StoreKV(inputs=(x,)):
            return _value_sizes(x, block)
        case Binary(inputs=(a, b), function="multiply"):
            return _value_sizes(a, block) * _value_sizes(b, block)
    # Nothing is known of the rest. A norm's gain is no guide to its output: it is often small just
    # where the input is large.
    return np.ones(value.width)


def _row_sizes(op: Matmul, block: Block) -> np.ndarray:
    """The RMS of each output, for independent inputs of RMS 1."""
    projection, norm, width = op.projection, block.writers.get(op.inputs[0]), op.inputs[0].width
    gain = (
        np.resize(norm.gain.astype(np.float64), width) if isinstance(norm, Norm) else np.ones(width)
    )
    sizes = np.sqrt(
        np.concatenate([np.square(w, dtype=np.float64) @ gain**2 for w in slices(projection)])
    )
    return sizes if projection.bias is None else np.hypot(sizes, projection.bias)
