"""What a graph's weights really take."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from vkq.graph.graph import Graph
from vkq.weights.dense import DenseMatrix
from vkq.weights.layout import raw_of
from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Matrix, Projection, stored_bytes
from vkq.weights.sq import SqMatrix


def describe(graph: Graph) -> tuple[float, dict[str, float]]:
    """The stored bits per weight of the blocks' linear layers, and each mode's share of them."""
    layers = list(graph.block_projections())
    weights = sum(projection.rows * inputs for projection, inputs in layers)
    stored = stored_bytes(projection for projection, _ in layers)
    return 8 * stored / weights, describe_matrices(layers)[1]


def describe_formats(graph: Graph) -> dict[str, Any]:
    """What the blocks' layers have beyond modes: activation bits, and SQ-format's settings.

    A sparsity of activations is the share of them that is narrow, over the inputs of all matrices.
    """
    layers = list(graph.block_projections())
    forms = {p.matrix.sq: None for p, _ in layers if isinstance(p.matrix, SqMatrix)}
    facts: dict[str, Any] = {
        "act_bits": sorted({projection.transform.act_bits for projection, _ in layers}),
        "sq": [
            {
                "bank": f.bank,
                "sparsity": f.sparsity,
                "high_bits": f.high_bits,
                "low_bits": f.low_bits,
            }
            for f in forms
        ],
    }
    narrow = [(p.transform, p.width, inputs) for p, inputs in layers if p.transform.is_narrow]
    static = sum(min(each.wide_blocks * width, inputs) for each, width, inputs in narrow)
    dynamic = sum(each.wide_in_block / width * inputs for each, width, inputs in narrow)
    if static or dynamic:
        facts["act_masks"] = "dynamic" if dynamic else "static"
        facts["act_sparsity"] = 1 - (static + dynamic) / sum(inputs for _, inputs in layers)
    return facts


def describe_matrices(layers: Iterable[tuple[Projection, int]]) -> tuple[float, dict[str, float]]:
    """The bits per weight and modes' shares of these matrices, each with its input's width."""
    stored = 0
    weights: Counter[str] = Counter()
    for projection, inputs in layers:
        stored += projection.matrix.nbytes
        weights.update(_weights_by_mode(projection.matrix, inputs))
    total = weights.total()
    return 8 * stored / total, {name: count / total for name, count in weights.most_common()}


def _weights_by_mode(matrix: Matrix, inputs: int) -> dict[str, int]:
    """The number of weights in each mode. Padding is stored, but is not counted."""
    rows = matrix.shape[0]
    if isinstance(matrix, DenseMatrix):
        name = "bfloat16" if matrix.data.dtype == np.uint16 else matrix.data.dtype.name
        return {name: rows * inputs}
    if isinstance(matrix, SqMatrix):
        return {matrix.sq.name: rows * inputs}
    if (raw := raw_of(matrix)) and raw.format.code_planes:
        return {raw.packing.name: rows * inputs}
    tiles, blocks = matrix.modes.shape
    heights = np.clip(rows - BLOCK_ROWS * np.arange(tiles), 0, BLOCK_ROWS)
    widths = np.clip(inputs - matrix.width * np.arange(blocks), 0, matrix.width)
    sizes = np.outer(heights, widths)
    return {mode.name: int(sizes[matrix.modes == mode.id].sum()) for mode in matrix.modes_used}
