"""`--parallel-layers`: pairs of layers read the same residual, and what they add is summed."""

from dataclasses import replace

from vkq.errors import InputError
from vkq.graph.graph import Block, Graph
from vkq.graph.ops import Binary, Value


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
    """Changes the model: the second layer of each pair in the span no longer sees the first."""
    layers = graph.layers
    pairs = (_pair(layers[index], layers[index + 1]) for index in span[::2])
    return replace(graph, layers=(*layers[: span.start], *pairs, *layers[span.stop :]))


def _pair(first: Block, second: Block) -> Block:
    """Both outputs hold the residual, so one copy of it is taken off."""
    residual = first.input
    own, added = Value(residual.width), Value(residual.width)
    moved = {second.input: residual, second.output: own}
    rewired = (
        replace(op, inputs=tuple(moved.get(v, v) for v in op.inputs), out=moved.get(op.out, op.out))
        for op in second.ops
    )
    subtract = Binary((own, residual), added, "subtract")
    add = Binary((first.output, added), second.output, "add")
    return Block((*first.ops, *rewired, subtract, add))
