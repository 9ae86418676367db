"""Merges projections of the same input, so that a layer is five operations."""

from collections.abc import Sequence
from dataclasses import replace

from vkq.graph.ops import Gate, Graph, Heads, Linear, Op
from vkq.weights.packed import BLOCK_ROWS


def fuse(graph: Graph) -> Graph:
    body: list[Op] = []
    for op in graph.body:
        body.append(op)
        if merged := _merge_heads(body[-3:]):
            body[-3:] = [merged]
        elif merged := _merge_gate(body[-2:]):
            body[-2:] = [merged]
    return replace(graph, body=tuple(body))


def _merge_heads(ops: Sequence[Op]) -> Linear | None:
    match ops:
        case [
            Linear(finish=Heads(layer, "q")) as q,
            Linear(finish=Heads(_, "k")) as k,
            Linear(finish=Heads(_, "v")) as v,
        ] if _can_merge(q, k, v):
            projections = q.projections + k.projections + v.projections
            return replace(q, projections=projections, finish=Heads(layer, "qkv"))
    return None


def _merge_gate(ops: Sequence[Op]) -> Linear | None:
    match ops:
        case [Linear(finish=None) as gate, Linear(finish=Gate(activation, by)) as up] if (
            by is gate.out and _can_merge(gate, up)
        ):
            projections = gate.projections + up.projections
            return replace(up, projections=projections, finish=Gate(activation, None))
    return None


def _can_merge(first: Linear, *others: Linear) -> bool:
    lead = first.projections[0]
    return all(
        op.source is first.source
        and op.norm is first.norm
        and projection.rows % BLOCK_ROWS == 0
        and projection.matrix.layout == lead.matrix.layout
        and projection.precision == lead.precision
        and projection.transform.agrees_with(lead.transform)
        for op in (first, *others)
        for projection in op.projections
    )
