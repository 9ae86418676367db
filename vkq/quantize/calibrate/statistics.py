"""The first pass: through the float model and back, to see where errors would matter.

The loss is that of tokens drawn from the model's own predictions. The mean square of its gradient
is then the Fisher information: the curvature of the KL divergence from the original.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library, like, to_numpy
from vkq.graph.experts import chosen_ids
from vkq.graph.graph import Block, Graph, InputGroup
from vkq.graph.ops import ExpertMatmul, Linear, Value
from vkq.graph.reference import Live
from vkq.quantize.calibrate.blocks import (
    Stream,
    advanced,
    embed,
    energies,
    gains_of,
    input_of,
    inputs_on,
    length_of,
    token_gains,
    width_of,
)
from vkq.quantize.calibrate.device import Device

_TOKENS = 8192  # are enough to rank the blocks, and so is half of a shorter text
_MEAN_EXPERT_SHARE = 0.2  # of each expert's importance, as other texts will choose other experts


@dataclass(frozen=True)
class Observed:
    """The statistics of the matmuls that read one input."""

    group: InputGroup
    weights: list[Array]
    importances: list[np.ndarray]  # the KL divergence for a unit of squared error in each output
    hessian: Array  # of the input, summed over the tokens, and over the experts
    tokens: int


def collect_statistics(
    device: Device,
    graph: Graph,
    chunks: np.ndarray,
    wanted: Collection[InputGroup],
    seed: int,
    report: Callable[[int, int], None],
) -> Iterator[Observed]:
    """Yields statistics from the last layer to the first. Only the layers' inputs are kept."""
    for layer, stream, gradients in _from_the_last(device, graph, chunks, seed, report):
        groups = [group for group in layer.input_groups if group in wanted]
        yield from _observe(device, layer, groups, stream, gradients)


def output_fishers(
    device: Device,
    graph: Graph,
    chunks: np.ndarray,
    seed: int,
    report: Callable[[int, int], None],
) -> list[np.ndarray]:
    """The Fisher information of each layer's output, as a matrix whose diagonal averages 1."""
    fishers = []
    for layer, stream, gradients in _from_the_last(device, graph, chunks, seed, report):
        rows = np.concatenate([each[layer.output] for each in gradients])
        rows = device.put(rows * gains_of(rows))
        fisher = to_numpy(rows.T @ rows)
        fishers.append(fisher / (fisher.diagonal().mean() or 1))
        deque(backward(device, layer, stream, gradients), maxlen=0)
    return fishers[::-1]


def _from_the_last(
    device: Device,
    graph: Graph,
    chunks: np.ndarray,
    seed: int,
    report: Callable[[int, int], None],
) -> Iterator[tuple[Block, Stream, Stream]]:
    """Each layer, with its inputs and its outputs' gradients, which the caller runs `backward`."""
    layers, streams = graph.layers, [embed(graph, chunks[:: max(2, chunks.size // _TOKENS)])]
    for done, layer in enumerate(layers):
        report(done, 4 * len(layers))
        streams.append(advanced(device, layer, streams[-1], graph.carried[done + 1]))
    gradients = head_gradients(device, graph.head, streams.pop(), np.random.default_rng(seed))
    for done, layer in enumerate(reversed(layers), 1):
        yield layer, streams.pop(), gradients
        report(len(layers) + 3 * done, 4 * len(layers))


def head_gradients(
    device: Device, head: Block, stream: Stream, random: np.random.Generator
) -> Stream:
    """The gradients at the end of the residual stream."""

    def seed(live: Live) -> Live:
        logits = live[head.output]
        xp = library(logits)
        odds = xp.exp(logits - xp.amax(logits, axis=1, keepdims=True))
        odds /= odds.sum(1)[:, None]
        draws = device.put(np.array([[random.random()] for _ in range(len(odds))], np.float32))
        mass = odds.cumsum(1)
        drawn = (mass[:, :-1] < draws * mass[:, -1:]).sum(1)
        odds[device.put(np.arange(len(odds))), drawn] -= 1
        return {head.output: odds}

    context = device.context(length_of(stream), cached=False)
    found = (device.differentiate(head, context, inputs_on(device, head, x), seed) for x in stream)
    return [{head.input: to_numpy(gradients[head.input])} for _, gradients in found]


def backward(
    device: Device, layer: Block, stream: Stream, gradients: Stream
) -> Iterator[tuple[Live, Live]]:
    """Yields each chunk's values and their gradients, and moves `gradients` before the layer."""
    context = device.context(length_of(stream))

    def seed(later: Live, live: Live) -> Live:
        return {value: device.put(each) for value, each in later.items() if value in live}

    for index, (inputs, later) in enumerate(zip(stream, gradients, strict=True)):
        given = inputs_on(device, layer, inputs)
        live, found = device.differentiate(layer, context, given, partial(seed, later))
        gradients[index] = {v: to_numpy(found[v]) if v in found else later[v] for v in inputs}
        yield live, found


def _observe(
    device: Device, layer: Block, groups: list[InputGroup], stream: Stream, gradients: Stream
) -> Iterator[Observed]:
    origin = device.put(np.zeros(0, np.float32))
    hessians = {group: arrays.zeros(origin, (width_of(group),) * 2) for group in groups}
    squares = {op: np.zeros(op.projection.rows, np.float32) for group in groups for op in group}
    for live, found in backward(device, layer, stream, gradients):
        for group, hessian in hessians.items():
            inputs = live[input_of(group)] * device.put(token_gains(layer, group, [live])[0])
            inputs = inputs.reshape(-1, width_of(group))
            hessian += inputs.T @ inputs
            for op in group:  # a token's error grows with its input
                squares[op] += to_numpy(_squares(op, energies(inputs), live, found[op.out]))
    for group in groups:
        hessian = hessians.pop(group)
        total = 2 * float(hessian.diagonal().sum()) or 1
        importances = [_smoothed(op, squares[op]) / total for op in group]
        matrices = [device.weights(op.projection, op.input_width) for op in group]
        yield Observed(group, matrices, importances, hessian, len(stream) * length_of(stream))


def _squares(op: Linear, energy: Array, live: dict[Value, Array], gradient: Array) -> Array:
    """Each row's squared gradients, weighted by `energy` and summed over the tokens it got."""
    if not isinstance(op, ExpertMatmul):
        return energy @ (gradient * gradient)
    ids = chosen_ids(live[op.inputs[1]])
    squares = (gradient * gradient).reshape(*ids.shape, -1) * energy.reshape(len(ids), -1, 1)
    owners = np.eye(op.experts.count, dtype=np.float32)[:, ids.ravel()]
    return (like(gradient, owners) @ squares.reshape(ids.size, -1)).ravel()


def _smoothed(op: Linear, squares: np.ndarray) -> np.ndarray:
    if not isinstance(op, ExpertMatmul):
        return squares
    return (1 - _MEAN_EXPERT_SHARE) * squares + _MEAN_EXPERT_SHARE * squares.mean()
