"""The first pass: through the float model and back, to see where errors would matter.

The loss is that of tokens drawn from the model's own predictions. The mean square of its gradient
is then the Fisher information: the curvature of the KL divergence from the original.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from vkq.graph import reference
from vkq.graph.graph import Block, Graph, InputGroup
from vkq.graph.ops import Linear
from vkq.quantize.basis import float_slices, float_weights
from vkq.quantize.calibrate.blocks import chunk_context, embed, input_of, token_gains
from vkq.weights.projection import Projection


@dataclass(frozen=True)
class Observed:
    """The statistics of the matmuls that read one input."""

    group: InputGroup
    weights: list[np.ndarray]
    importances: list[np.ndarray]  # the KL divergence for a unit of squared error in each output
    hessian: np.ndarray  # of the input, summed over the tokens
    tokens: int


def collect_statistics(
    graph: Graph,
    chunks: np.ndarray,
    wanted: Collection[InputGroup],
    seed: int,
    report: Callable[[int, int], None],
) -> Iterator[Observed]:
    """Yields statistics from the last layer to the first. Only the layers' inputs are kept."""
    layers, streams = graph.layers, [embed(graph, chunks)]
    for done, layer in enumerate(layers):
        report(done, 4 * len(layers))
        context = chunk_context(chunks.shape[1])
        streams.append(np.stack([reference.run(layer, context, x) for x in streams[-1]]))
    random = np.random.default_rng(seed)
    gradient = np.stack([head_gradient(graph.head, x, random) for x in streams.pop()])
    for done, layer in enumerate(reversed(layers), 1):
        yield from _observe(layer, streams.pop(), gradient, wanted)
        report(len(layers) + 3 * done, 4 * len(layers))


def head_gradient(head: Block, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The gradient at the end of the residual stream, for one chunk."""
    live = reference.trace(head, chunk_context(len(x), float_bytes=0), x)
    odds = live[head.output]  # no backward function of a head reads this, so it is reused
    for row in odds:
        np.exp(row - row.max(), out=row)
        mass = np.cumsum(row, dtype=np.float64)
        row /= np.float32(mass[-1])
        row[min(int(np.searchsorted(mass, random.random() * mass[-1])), len(row) - 1)] -= 1

    def transposed(gradient: np.ndarray, projection: Projection) -> np.ndarray:
        total, start = np.zeros_like(x), 0
        for part in float_slices(projection, x.shape[1]):
            total += gradient[:, start : start + len(part)] @ part
            start += len(part)
        return total

    return reference.backpropagate(head, live, odds, transposed)[head.input]


def _observe(
    layer: Block, stream: np.ndarray, gradient: np.ndarray, wanted: Collection[InputGroup]
) -> Iterator[Observed]:
    """Yields one layer's statistics, and moves `gradient` from its output to its input."""
    ops, context = layer.find(Linear), chunk_context(stream.shape[1])
    floats = {op.projection: float_weights(op.projection, op.inputs[0].width) for op in ops}
    hessians = {g: np.zeros((input_of(g).width,) * 2, np.float32) for g in layer.input_groups}
    squares = {op: np.zeros(op.out.width, np.float32) for op in ops}
    for index, x in enumerate(stream):
        live = reference.trace(layer, context, x)
        found = reference.backpropagate(layer, live, gradient[index], lambda g, p: g @ floats[p])
        for group, hessian in hessians.items():
            inputs = live[input_of(group)] * token_gains(layer, group, live)
            hessian += inputs.T @ inputs
            energy = np.einsum("ij,ij->i", inputs, inputs)  # a token's error grows with its input
            for op in group:
                squares[op] += energy @ np.square(found[op.out])
        gradient[index] = found[layer.input]
    for group, hessian in hessians.items():
        if group in wanted:
            importances = [squares[op] / (2 * hessian.trace() or 1) for op in group]
            matrices = [floats[op.projection] for op in group]
            yield Observed(group, matrices, importances, hessian, len(stream) * stream.shape[1])
