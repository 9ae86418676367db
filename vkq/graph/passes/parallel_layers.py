"""`--parallel-layers`: pairs of layers read the same residual, and what they add is summed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vkq.errors import InputError
from vkq.graph.ops import Add, Attention, Gate, Graph, Heads, Linear, Merge, Op, Value


def layer_range(text: object, layers: int) -> range:
    """The layers that "A:B" pairs up. An odd one at the end is left out."""
    first, colon, stop = text.partition(":") if isinstance(text, str) else ("", "", "")
    if not colon or not all(end.isdecimal() and len(end) < 9 for end in (first, stop) if end):
        raise InputError(f'parallel layers must be a range such as "4:28", not {text!r}')
    span = range(int(first or 0), int(stop or layers))
    if span.stop > layers or len(span) < 2:
        raise InputError(
            f"parallel layers {text} must hold two or more of this model's layers, 0:{layers}"
        )
    return span[: len(span) // 2 * 2]


def side_by_side(graph: Graph, span: range) -> Graph:
    """Another model than `graph`: the second layer of a pair no longer sees the first."""
    starts = [i for i, op in enumerate(graph.body) if _opens_layer(op)] + [len(graph.body)]
    body = list(graph.body[: starts[span.start]])
    for layer in span[::2]:
        first, second = (graph.body[starts[i] : starts[i + 1]] for i in (layer, layer + 1))
        body += _pair(first, second)
    return replace(graph, body=(*body, *graph.body[starts[span.stop] :]))


def concurrent_matmuls(graph: Graph) -> dict[Linear, int]:
    """For each product of the body, how many have as long a chain of operations before them."""
    depths: dict[Value | None, int] = {}
    products = {}
    for op in graph.body:
        if isinstance(op, Linear):
            gate = op.finish.gate if isinstance(op.finish, Gate) else None
            depths[op.out] = products[op] = depths[gate or op.source] + 1
        elif isinstance(op, Merge):
            depths[op.out] = max(depths[op.first], depths[op.second]) + 1
        else:
            depths[op.out] = depths[op.query] + 1 if isinstance(op, Attention) else 0
    counts = Counter((depth, op.projections[0].rows) for op, depth in products.items())
    return {op: counts[depth, op.projections[0].rows] for op, depth in products.items()}


def _opens_layer(op: Op) -> bool:
    return isinstance(op, Linear) and isinstance(op.finish, Heads) and op.finish.part == "q"


def _pair(first: Sequence[Op], second: Sequence[Op]) -> list[Op]:
    opening, between, out = first[0], first[-1].out, second[-1].out
    assert isinstance(opening, Linear) and between is not None and out is not None
    residual, own = opening.source, Value(out.width)

    def rewire(op: Op) -> Op:
        if not isinstance(op, Linear):
            return op
        return replace(
            op,
            source=residual if op.source is between else op.source,
            finish=Add(residual) if op.finish == Add(between) else op.finish,
            out=own if op.out is out else op.out,
        )

    return [*first, *map(rewire, second), Merge(between, own, residual, out)]
