"""The first pass: through the float model and back, to see where errors would matter."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from vkq.graph.ops import Graph
from vkq.quantize.basis import float_weights
from vkq.quantize.calibrate import gradients
from vkq.quantize.calibrate.blocks import (
    InputGroup,
    Stage,
    embed,
    projections_of,
    read,
    run,
    split,
    stage_weights,
    token_gains,
)


@dataclass(frozen=True)
class Observed:
    """The projections that read one input."""

    readers: InputGroup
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
    """From the last stage to the first. Only the stages' inputs are kept on the way up."""
    stages, streams = list(split(graph)), [embed(graph, chunks)]
    for done, stage in enumerate(stages):
        report(done, 4 * len(stages))
        weights = stage_weights()
        streams.append(np.stack([run(stage, x, weights)[stage.out] for x in streams[-1]]))
    random = np.random.default_rng(seed)
    gradient = np.stack([gradients.from_head(graph.head, x, random) for x in streams.pop()])
    for done, stage in enumerate(reversed(stages), 1):
        yield from _observe(stage, streams.pop(), gradient, wanted)
        report(len(stages) + 3 * done, 4 * len(stages))


def _observe(
    stage: Stage, stream: np.ndarray, gradient: np.ndarray, wanted: Collection[InputGroup]
) -> Iterator[Observed]:
    """Also moves `gradient` from the stage's output to its input."""
    ops = [op for readers in stage.readers for op in readers]
    floats = {op.projections[0]: float_weights(op.projections[0], op.source.width) for op in ops}
    hessians = {r: np.zeros((r[0].source.width,) * 2, np.float32) for r in stage.readers}
    squares = {op: np.zeros(op.projections[0].rows, np.float32) for op in ops}
    weights = stage_weights()
    for index, x in enumerate(stream):
        live = run(stage, x, weights)
        found = gradients.through_stage(stage, live, gradient[index], floats)
        for readers, hessian in hessians.items():
            inputs = read(readers[0], live)
            inputs = inputs * token_gains(readers, live, inputs)
            hessian += inputs.T @ inputs
            energy = np.einsum("ij,ij->i", inputs, inputs)  # a token's error grows with its input
            for op in readers:
                squares[op] += energy @ np.square(found[op])
        gradient[index] = found[stage.source]
    for readers, hessian in hessians.items():
        if readers in wanted:
            importances = [squares[op] / (2 * hessian.trace() or 1) for op in readers]
            matrices = [floats[projection] for projection in projections_of(readers)]
            yield Observed(readers, matrices, importances, hessian, len(stream) * stream.shape[1])
