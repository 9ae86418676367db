"""Turns RoPE on part of a head into RoPE on all of it, which the fused kernels do.

A score is the same in any order of a head's elements, if queries and keys share it. So their
matrices' rows move to put each rotated pair half a head apart, and the other pairs stand still.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from vkq.graph.graph import Block, Graph
from vkq.graph.ops import Attention, Matmul, Norm, Op, Rope, Rotary, StoreKV


def widen_partial_rope(graph: Graph) -> Graph:
    widened = cache(_widened)  # layers that share a table go on sharing it

    def rewrite(block: Block) -> Block:
        changed: dict[Op, Op] = {}
        for op in block.find(Attention):
            store = block.private_writer(op.inputs[1], StoreKV)
            q = block.private_writer(op.inputs[0], Rope)
            k = block.private_writer(store.inputs[0], Rope) if store else None
            size = op.cache.head_size
            if not (q and k and q.rotary is k.rotary and q.head_size == k.head_size == size):
                continue
            if 2 * q.pairs < size and all(moved := [_reordered(block, rope) for rope in (q, k)]):
                changed |= moved[0] | moved[1]
                changed |= {rope: replace(rope, rotary=widened(q.rotary, size)) for rope in (q, k)}
        return block.edited(changed)

    return graph.map_blocks(rewrite)


def _widened(rotary: Rotary, size: int) -> Rotary:
    pairs, still = len(rotary.frequencies), (0, size // 2 - len(rotary.frequencies))
    magnitudes = np.pad(np.broadcast_to(rotary.magnitude, pairs), still, constant_values=1)
    return Rotary(np.pad(rotary.frequencies, still), magnitudes)


def _reordered(block: Block, rope: Rope) -> dict[Op, Op]:
    """The matmul before the op, and any norm of heads, in the new order. Empty if it cannot be."""
    pairs, half = rope.pairs, rope.head_size // 2
    order = np.r_[:pairs, 2 * pairs : half + pairs, pairs : 2 * pairs, half + pairs : 2 * half]
    source, changed = rope.inputs[0], dict[Op, Op]()
    norm = block.private_writer(source, Norm)
    if norm and norm.size == rope.head_size and norm.bias is None:
        source, changed[norm] = norm.inputs[0], replace(norm, gain=norm.gain[order])
    rows = np.arange(source.width).reshape(-1, rope.head_size)[:, order].ravel()
    matmul = block.private_writer(source, Matmul)
    if matmul and (projection := matmul.projection.take_rows(rows)):
        return changed | {matmul: replace(matmul, projection=projection)}
    return {}
