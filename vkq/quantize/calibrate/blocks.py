"""A graph as a chain of stages, each of which runs on a whole chunk of text with no KV cache.

A stage adds to the residual stream once: it is a layer's attention, or its MLP.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkq.backends.numpy.functions import ACTIVATIONS, attend, normalize, turn
from vkq.backends.numpy.weights import Weights, look_up
from vkq.errors import ModelError
from vkq.graph.ops import Activate, Add, Attention, Embed, Gate, Graph, Heads, Linear, Value
from vkq.weights.projection import Projection

Live = dict[Any, np.ndarray]  # by Value; keys and values by their Heads
InputGroup = tuple[Linear, ...]  # operations that read one input

QUERIES_AT_ONCE = 128  # early queries then skip most of the keys
_LOUDEST = 16  # in median energies


@dataclass(frozen=True, eq=False)
class Stage:
    source: Value
    steps: tuple[InputGroup | Attention, ...]
    out: Value

    @property
    def readers(self) -> list[InputGroup]:
        return [step for step in self.steps if isinstance(step, tuple)]


def split(graph: Graph) -> Iterator[Stage]:
    steps: list[InputGroup | Attention] = []
    for op in graph.body:
        if isinstance(op, Attention):
            steps.append(op)
        elif isinstance(op, Linear):
            last = steps[-1] if steps else None
            if isinstance(last, tuple) and last[0].source is op.source and last[0].norm is op.norm:
                steps[-1] = (*last, op)
            else:
                steps.append((op,))
            if isinstance(op.finish, Add) and op.out:
                yield Stage(op.finish.residual, tuple(steps), op.out)
                steps = []


def projections_of(readers: InputGroup) -> list[Projection]:
    return [op.projections[0] for op in readers]


def stage_weights() -> Weights:
    """Keeps a float copy of every matrix that it meets, so each stage needs its own."""
    return Weights(cap=1 << 62)


def embed(graph: Graph, chunks: np.ndarray) -> np.ndarray:
    """Token ids [chunks, length] to the residual stream [chunks, length, width]."""
    op = next(op for op in graph.body if isinstance(op, Embed))
    rows = look_up(op.table, chunks.ravel(), op.out.width).reshape(*chunks.shape, -1)
    return rows if op.positions is None else rows + op.positions[: chunks.shape[1]]


def run(stage: Stage, x: np.ndarray, weights: Weights) -> Live:
    """All that the stage computes from one chunk, with each product under its operation."""
    live: Live = {stage.source: x}
    for step in stage.steps:
        if isinstance(step, Attention):
            run_attention(step, live)
            continue
        inputs = read(step[0], live)
        for op in step:
            live[op] = weights.project(inputs, op.projections[0])
            finish(op, live[op], live)
    return live


def read(op: Linear, live: Live) -> np.ndarray:
    return normalize(live[op.source], op.norm) if op.norm else live[op.source]


def finish(op: Linear, product: np.ndarray, live: Live) -> None:
    match op.finish:
        case Add(residual):
            product = live[residual] + product
        case Activate(activation):
            product = ACTIVATIONS[activation](product)
        case Gate(activation, gate):
            product = ACTIVATIONS[activation](live[gate]) * product
        case Heads(layer, part) if part != "v":
            heads = product.reshape(len(product), -1, layer.head_size)
            if layer.head_norms:
                heads = normalize(heads, layer.head_norms["qk".index(part)])
            product = turn(heads, layer.rope.table(np.arange(len(heads)))).reshape(product.shape)
    live[op.out or op.finish] = product


def run_attention(op: Attention, live: Live) -> None:
    query, (keys, values) = live[op.query], keys_and_values(op, live)
    out = live[op.out] = np.empty_like(query)
    for start in range(0, len(query), QUERIES_AT_ONCE):
        stop = min(start + QUERIES_AT_ONCE, len(query))
        positions = np.arange(start, stop)
        out[start:stop] = attend(query[start:stop], positions, keys[:stop], values[:stop], op.layer)


def keys_and_values(op: Attention, live: Live) -> tuple[np.ndarray, np.ndarray]:
    shape = -1, op.layer.kv_heads, op.layer.head_size
    return live[Heads(op.layer, "k")].reshape(shape), live[Heads(op.layer, "v")].reshape(shape)


def token_gains(readers: InputGroup, live: Live, inputs: np.ndarray) -> np.ndarray:
    """[tokens, 1], at most 1. A few tokens hold huge activations, and would drown the rest."""
    outputs = [live[op.out] for op in readers if isinstance(op.finish, Add)]
    gains = np.ones(len(inputs), np.float32)
    for rows in (inputs, *outputs):
        energy = np.einsum("ij,ij->i", rows, rows)
        if not np.isfinite(energy).all():
            raise ModelError(
                f"activations overflow at {readers[0].projections[0].name}: "
                "get an undamaged checkpoint"
            )
        if limit := _LOUDEST * np.median(energy):
            gains = np.minimum(gains, np.sqrt(limit / np.maximum(energy, limit)))
    return gains[:, None]
