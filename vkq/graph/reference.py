"""What each op means, forward and backward. The NumPy backend and calibration both run on this.

Forward functions take PyTorch's tensors too, whose gradients come from autograd.
Fused ops have no entry, so a comparison with the reference also checks fusion.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from vkq import arrays
from vkq.arrays import Array
from vkq.graph import experts, functions, gradients, recurrence
from vkq.graph.experts import Product
from vkq.graph.graph import Block
from vkq.graph.ops import (
    Attention,
    Binary,
    Combine,
    Concat,
    Embed,
    EmbedPosition,
    ExpertMatmul,
    GatedDelta,
    Hadamard,
    Matmul,
    Norm,
    Op,
    Recurrent,
    Rope,
    Route,
    ShortConv,
    Slice,
    StoreKV,
    Unary,
    Value,
)
from vkq.graph.table import OpTable
from vkq.weights.float_cache import look_up
from vkq.weights.projection import Projection

Live = dict[Value, Array]
Rule = Callable[..., Array]  # (op, state, *inputs) to the output; it updates the state


class Weights(Protocol):
    def project(self, x: Array, projection: Projection, rows: range | None = None) -> Array:
        """The projection's outputs, or these of them."""


@dataclass
class Context:
    """What ops need besides their inputs.

    The tokens here are one sequence from position 0, so they need no KV cache and no earlier
    state. A subclass that keeps those overrides the methods.
    """

    tokens: np.ndarray
    positions: np.ndarray
    weights: Weights
    put: Callable[[np.ndarray], Array] = np.asarray  # moves an array to where the values are

    def store(self, op: StoreKV, x: Array) -> Array:
        return x

    def attend(self, op: Attention, query: Array, keys: Array, values: Array) -> Array:
        parts = []
        for start in range(0, len(query), functions.QUERIES_AT_ONCE):
            stop = start + functions.QUERIES_AT_ONCE
            own = query[start:stop], self.positions[start:stop]
            parts.append(functions.attend(op, *own, keys[:stop], values[:stop]))
        return arrays.library(query).concatenate(parts)

    def recur(self, op: Recurrent, rule: Rule, *inputs: Array) -> Array:
        return rule(op, arrays.zeros(inputs[0], (op.state.size,)), *inputs)


class Backward(NamedTuple):
    """What an op's backward function needs besides its inputs."""

    gradient: np.ndarray  # of the output
    out: np.ndarray
    transposed: Product  # multiplies the gradient of a projection's output by its weights


class Meaning(NamedTuple):
    forward: Callable[..., Array]  # (op, context, *inputs) to the output
    backward: Callable[..., Any]  # (op, backward, *inputs) to each gradient


MEANINGS = OpTable(
    "the reference",
    {
        Embed: Meaning(
            lambda op, c: look_up(op.table, c.tokens, op.out.width),
            lambda op, b: [],
        ),
        EmbedPosition: Meaning(
            lambda op, c: c.put(op.table[c.positions]),
            lambda op, b: [],
        ),
        Matmul: Meaning(
            lambda op, c, x: c.weights.project(x, op.projection),
            lambda op, b, x: [b.transposed(b.gradient, op.projection, None)],
        ),
        Norm: Meaning(
            lambda op, c, x: functions.normalize(op, x),
            lambda op, b, x: [gradients.through_norm(op, b.gradient, x)],
        ),
        Unary: Meaning(
            lambda op, c, x: functions.UNARY[op.function](x, op.constant),
            lambda op, b, x: [gradients.through_unary(op, b.gradient, x)],
        ),
        Binary: Meaning(
            lambda op, c, x, y: functions.BINARY[op.function](x, y),
            lambda op, b, x, y: gradients.through_binary(op, b.gradient, x, y),
        ),
        Slice: Meaning(
            lambda op, c, x: x[:, op.start : op.start + op.out.width],
            lambda op, b, x: [gradients.through_slice(op, b.gradient)],
        ),
        Concat: Meaning(
            lambda op, c, x, y: arrays.library(x).concatenate([x, y], 1),
            lambda op, b, x, y: np.hsplit(b.gradient, [x.shape[1]]),
        ),
        Rope: Meaning(
            lambda op, c, x: functions.apply_rope(op, x, c.positions),
            lambda op, b, x: [functions.apply_rope(op, b.gradient, -np.arange(len(x)))],
        ),
        Hadamard: Meaning(
            lambda op, c, x: functions.hadamard(op, x),
            lambda op, b, x: [gradients.through_hadamard(op, b.gradient)],
        ),
        ShortConv: Meaning(
            lambda op, c, x: c.recur(op, recurrence.convolve, x),
            lambda op, b, x: [recurrence.through_convolution(op, b.gradient)],
        ),
        GatedDelta: Meaning(
            lambda op, c, *inputs: c.recur(op, recurrence.gated_delta, *inputs),
            lambda op, b, *inputs: recurrence.through_gated_delta(op, b.gradient, *inputs),
        ),
        Route: Meaning(
            lambda op, c, x: experts.route(op, x),
            lambda op, b, x: [experts.through_route(op, b.gradient, b.out, x)],
        ),
        ExpertMatmul: Meaning(
            lambda op, c, x, choices: experts.multiply(op, c.weights.project, x, choices),
            lambda op, b, x, choices: experts.through_multiply(
                op, b.transposed, b.gradient, choices
            ),
        ),
        Combine: Meaning(
            lambda op, c, x, choices: experts.combine(x, choices),
            lambda op, b, x, choices: experts.through_combine(b.gradient, x, choices),
        ),
        StoreKV: Meaning(
            lambda op, c, x: c.store(op, x),
            lambda op, b, x: [b.gradient],
        ),
        Attention: Meaning(
            lambda op, c, *qkv: c.attend(op, *qkv),
            lambda op, b, *qkv: gradients.through_attention(op, b.gradient, b.out, *qkv),
        ),
    },
)


def evaluate(op: Op, context: Context, live: Mapping[Value, Array]) -> Array:
    return MEANINGS[type(op)].forward(op, context, *(live[value] for value in op.inputs))


def drop_spent(block: Block, op: Op, live: Live) -> None:
    """Frees the inputs that `op` was the last to read."""
    for value in op.inputs:
        if block.readers[value][-1] is op:
            live.pop(value, None)


def run(block: Block, context: Context, x: np.ndarray | None = None) -> np.ndarray:
    """The block's output for the input `x`. An embedding has no input."""
    live = {} if x is None else {block.input: x}
    for op in block.ops:
        live[op.out] = evaluate(op, context, live)
        drop_spent(block, op, live)
    return live[block.output]


def trace(block: Block, context: Context, inputs: Live) -> Live:
    """Every value of the block, with its inputs."""
    live = dict(inputs)
    for op in block.ops:
        live[op.out] = evaluate(op, context, live)
    return live


def backpropagate(block: Block, live: Live, outputs: Live, transposed: Product) -> Live:
    """The gradient of every value in the `trace`, from those of the block's outputs."""
    found = dict(outputs)
    for op in reversed(block.ops):
        backward = Backward(found[op.out], live[op.out], transposed)
        parts = MEANINGS[type(op)].backward(op, backward, *(live[value] for value in op.inputs))
        for value, part in zip(op.inputs, parts, strict=True):
            found[value] = found[value] + part if value in found else part
    return found
