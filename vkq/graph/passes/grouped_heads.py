"""Reorders a delta rule's value heads, where a rotation would have to gather them afterwards.

The heads are independent. So the rows of the matrices before them can move instead, at no cost.
"""

from dataclasses import replace

import numpy as np

from vkq.graph.graph import Block
from vkq.graph.ops import Binary, GatedDelta, Hadamard, Matmul, Norm, Op, ShortConv, Unary


def group_value_heads(block: Block) -> Block:
    changed: dict[Op, Op] = {}
    for op in block.find(Hadamard):
        changed |= _regrouped(block, op)
    return block.edited(changed)


def _regrouped(block: Block, rotation: Hadamard) -> dict[Op, Op]:
    """The ops from the matmuls to the rotation, in the new order. Empty if it cannot be."""
    writer = block.private_writer
    product = writer(rotation.inputs[0], Binary) if rotation.order is not None else None
    if not product:
        return {}
    norm, gate = writer(product.inputs[0], Norm), writer(product.inputs[1], Unary)
    delta = writer(norm.inputs[0], GatedDelta) if norm else None
    activation = writer(delta.inputs[0], Unary) if delta else None
    convolution = writer(activation.inputs[0], ShortConv) if activation else None
    if not (norm and gate and delta and convolution):
        return {}
    heads, order = delta.heads, np.argsort(delta.heads.key_of_value, kind="stable")
    columns = np.arange(delta.out.width).reshape(heads.values, -1)[order].ravel()
    if norm.size != heads.value_size or not np.array_equal(columns, np.asarray(rotation.order)):
        return {}
    first = heads.input_width - len(columns)
    channels = np.r_[:first, first + columns]
    changed: dict[Op, Op] = {
        rotation: replace(rotation, order=None),
        convolution: replace(convolution, taps=convolution.taps[:, channels]),
        delta: replace(
            delta,
            heads=replace(heads, tiled=False),
            rates=delta.rates[order],
            bias=delta.bias[order],
        ),
    }
    sources = *convolution.inputs, *delta.inputs[1:], *gate.inputs
    for source, rows in zip(sources, (channels, order, order, columns), strict=True):
        matmul = writer(source, Matmul)
        if not (matmul and (projection := matmul.projection.take_rows(rows))):
            return {}
        changed[matmul] = replace(matmul, projection=projection)
    return changed
