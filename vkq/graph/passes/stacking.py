"""Stacks matmuls that read one input, so that one kernel prepares it once and multiplies all."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from vkq.graph.fused import MAX_PARTS, PART_ROWS, FusedMatmul, Part, Split, Store
from vkq.graph.graph import Block
from vkq.graph.ops import Op, Value
from vkq.weights.packed import BLOCK_ROWS, round_up


def stacked(ops: Sequence[FusedMatmul]) -> FusedMatmul | None:
    """The first op with the projections of all, if one kernel can read them as one matrix."""
    projections = tuple(projection for op in ops for projection in op.projections)
    whole_tiles = all(projection.rows % BLOCK_ROWS == 0 for projection in projections)
    if whole_tiles and all(_alike(ops[0], op) for op in ops):
        return replace(ops[0], projections=projections)
    return None


def stack_siblings(block: Block, supports: Callable[[Op], bool]) -> Block:
    """Joins the matmuls of one input that only store their sums."""
    groups: list[list[FusedMatmul]] = []
    for op in block.ops[:-1]:
        if type(op) is FusedMatmul and isinstance(op.epilogue, Store):
            fitting = (g for g in groups if len(g) < MAX_PARTS and _alike(g[0], op))
            if group := next(fitting, None):
                group.append(op)
            else:
                groups.append([op])
    changed: dict[Op, Sequence[Op]] = {}
    for group in groups:
        if len(group) > 1 and (ops := _split(group)) and all(map(supports, ops)):
            changed |= dict.fromkeys(group, ()) | {group[0]: ops}
    return Block(tuple(new for op in block.ops for new in changed.get(op, (op,))))


def _alike(first: FusedMatmul, other: FusedMatmul) -> bool:
    a, b = first.projections[0], other.projections[0]
    return (
        (first.source, first.norm, first.rotated_blocks)
        == (other.source, other.norm, other.rotated_blocks)
        and (a.matrix.layout, a.precision) == (b.matrix.layout, b.precision)
        and a.transform.agrees_with(b.transform)
    )


def _split(ops: Sequence[FusedMatmul]) -> list[Op]:
    """One matmul and its parts. A matrix is padded with its last row."""
    projections, starts = [], [0]
    for op in ops:
        (own,), rows = op.projections, round_up(op.rows, PART_ROWS)
        padded = own if rows == own.rows else own.take_rows(np.arange(rows).clip(max=own.rows - 1))
        if padded is None:
            return []
        projections.append(padded)
        starts.append(starts[-1] + rows)
    whole, split = Value(starts[-1]), Split(tuple(op.rows for op in ops))
    parts = [Part((whole,), op.out, start) for op, start in zip(ops, starts, strict=False)]
    return [replace(ops[0], out=whole, projections=tuple(projections), epilogue=split), *parts]
