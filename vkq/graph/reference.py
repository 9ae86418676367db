"""What each op means, forward and backward. The NumPy backend and calibration both run on this.

Fused ops have no entry, so a comparison with the reference also checks fusion.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from vkq.errors import UnsupportedOpError
from vkq.graph import experts, functions, gradients, recurrence
from vkq.graph.graph import Block
from vkq.graph.ops import (
    Attention,
    Binary,
    Combine,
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
from vkq.weights.float_cache import FloatCache, look_up
from vkq.weights.projection import Projection

Live = dict[Value, np.ndarray]
Rule = Callable[..., np.ndarray]  # (op, state, *inputs) to the output; it updates the state


@dataclass
class Context:
    """What ops need besides their inputs.

    The tokens here are one sequence from position 0, so they need no KV cache and no earlier
    state. A subclass that keeps those overrides the methods.
    """

    tokens: np.ndarray
    positions: np.ndarray
    weights: FloatCache

    def store(self, op: StoreKV, x: np.ndarray) -> np.ndarray:
        return x

    def attend(
        self, op: Attention, query: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        out = np.empty_like(query)
        for start in range(0, len(query), functions.QUERIES_AT_ONCE):
            stop = start + functions.QUERIES_AT_ONCE
            own = query[start:stop], self.positions[start:stop]
            out[start:stop] = functions.attend(op, *own, keys[:stop], values[:stop])
        return out

    def recur(self, op: Recurrent, rule: Rule, *inputs: np.ndarray) -> np.ndarray:
        return rule(op, np.zeros(op.state.size, np.float32), *inputs)


# Multiplies the gradient of a projection's output by its weights.
Transposed = Callable[[np.ndarray, Projection], np.ndarray]


class Backward(NamedTuple):
    """What an op's backward function needs besides its inputs."""

    gradient: np.ndarray  # of the output
    out: np.ndarray
    transposed: Transposed


def _no_gradient(op: Op, *rest: object) -> NoReturn:
    raise UnsupportedOpError(f"the reference has no gradient for {type(op).__name__}")


class Meaning(NamedTuple):
    forward: Callable[..., np.ndarray]  # (op, context, *inputs) to the output
    backward: Callable[..., Any] = _no_gradient  # (op, backward, *inputs) to each gradient


MEANINGS = OpTable(
    "the reference",
    {
        Embed: Meaning(
            lambda op, c: look_up(op.table, c.tokens, op.out.width),
            lambda op, b: [],
        ),
        EmbedPosition: Meaning(
            lambda op, c: op.table[c.positions],
            lambda op, b: [],
        ),
        Matmul: Meaning(
            lambda op, c, x: c.weights.project(x, op.projection),
            lambda op, b, x: [b.transposed(b.gradient, op.projection)],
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
        Route: Meaning(lambda op, c, x: experts.route(op, x)),
        ExpertMatmul: Meaning(
            lambda op, c, x, choices: experts.multiply(op, c.weights, x, choices)
        ),
        Combine: Meaning(lambda op, c, x, choices: experts.combine(x, choices)),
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


def evaluate(op: Op, context: Context, live: Mapping[Value, np.ndarray]) -> np.ndarray:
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


def trace(block: Block, context: Context, x: np.ndarray) -> Live:
    """Every value of the block, for the input `x`."""
    live = {block.input: x}
    for op in block.ops:
        live[op.out] = evaluate(op, context, live)
    return live


def backpropagate(block: Block, live: Live, gradient: np.ndarray, transposed: Transposed) -> Live:
    """The gradient of every value in the `trace`, from that of the block's output."""
    found = {block.output: gradient}
    for op in reversed(block.ops):
        backward = Backward(found[op.out], live[op.out], transposed)
        parts = MEANINGS[type(op)].backward(op, backward, *(live[value] for value in op.inputs))
        for value, part in zip(op.inputs, parts, strict=True):
            found[value] = found[value] + part if value in found else part
    return found
