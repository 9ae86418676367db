"""Rewrites that leave a model's results as they are, and let more of it fuse."""

from dataclasses import replace

import numpy as np

from vkq.graph.graph import Block, Graph
from vkq.graph.ops import Binary, EmbedPosition, Matmul, Op, Unary, Value
from vkq.graph.passes.grouped_heads import group_value_heads
from vkq.graph.passes.partial_rope import widen_partial_rope


def simplify(graph: Graph, context: int) -> Graph:
    """The graph for sequences of up to `context` positions."""
    graph = widen_partial_rope(graph).map_blocks(group_value_heads)
    return graph.map_blocks(lambda block: _fold_scales(_drop_unit_factors(block, context)))


def _fold_scales(block: Block) -> Block:
    """A constant factor after a matmul joins the gains of the matmul's input, and its bias."""
    changed: dict[Op, Op | None] = {}
    for op in block.find(Unary):
        matmul = block.private_writer(op.inputs[0], Matmul)
        if matmul and op.function == "scale" and op.constant > 0:
            old, factor = matmul.projection, np.float32(op.constant)
            gains = old.transform.smoothing
            gains = np.ones(matmul.inputs[0].width, np.float32) if gains is None else gains
            transform = replace(old.transform, smoothing=factor * gains.astype(np.float32))
            bias = None if old.bias is None else factor * old.bias
            folded = Matmul(matmul.inputs, op.out, replace(old, transform=transform, bias=bias))
            changed |= {matmul: folded, op: None}
    return block.edited(changed)


def _drop_unit_factors(block: Block, context: int) -> Block:
    """A factor for each position goes if it is 1 all through the context."""
    changed: dict[Op, Op | None] = {}
    same: dict[Value, Value] = {}
    for op in block.find(Binary):
        factor = block.private_writer(op.inputs[1], EmbedPosition)
        is_unit = factor and op.function == "multiply" and (factor.table[:context] == 1).all()
        if factor and is_unit and op.out is not block.output:
            changed |= {factor: None, op: None}
            same[op.out] = same.get(op.inputs[0], op.inputs[0])
    for reader in (reader for value in same for reader in block.readers[value]):
        inputs = tuple(same.get(value, value) for value in reader.inputs)
        changed.setdefault(reader, replace(reader, inputs=inputs))
    return block.edited(changed)
