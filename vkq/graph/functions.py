"""The arithmetic of the ops, in float32, on NumPy or PyTorch."""

from collections.abc import Callable

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library, like, times_sigmoid
from vkq.graph.ops import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Attention,
    BinaryFunction,
    Hadamard,
    Norm,
    Rope,
    UnaryFunction,
)
from vkq.weights.transform import rotate

QUERIES_AT_ONCE = 128  # in a run of tokens from position 0, early queries then skip most keys

# Each takes the input and the op's constant.
UNARY: dict[UnaryFunction, Callable[[Array, float], Array]] = {
    "silu": lambda x, _: times_sigmoid(x, x),
    "relu2": lambda x, _: x.clip(min=0) * x,
    "gelu_tanh": lambda x, _: (
        0.5 * x * (1 + library(x).tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    ),
    "sigmoid": lambda x, _: nan_unless_finite(times_sigmoid(1, x), x),
    "scale": lambda x, factor: x * factor,
    "soft_cap": lambda x, cap: nan_unless_finite(cap * library(x).tanh(x / cap), x),
}
BINARY: dict[BinaryFunction, Callable[[Array, Array], Array]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "clamped_swiglu": lambda gate, up: nan_unless_finite(_clamped_swiglu(gate, up), gate + up),
}


def _clamped_swiglu(gate: Array, up: Array) -> Array:
    gate = gate.clip(max=SWIGLU_LIMIT)
    return times_sigmoid(gate, SWIGLU_ALPHA * gate) * (up.clip(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def nan_unless_finite(result: Array, source: Array) -> Array:
    """The result of an op that would hide an overflow, which must reach the logits."""
    xp = library(result)
    return xp.where(xp.isfinite(source), result, np.nan)


def as_heads(x: Array, size: int) -> Array:
    return x.reshape(len(x), x.shape[1] // size, size)


def normalize(op: Norm, x: Array) -> Array:
    xp, heads = library(x), as_heads(x, op.size)
    if op.bias is not None:
        heads = heads - heads.mean(axis=-1, keepdims=True)
    mean_square = xp.square(heads).mean(axis=-1, keepdims=True)
    rms = nan_unless_finite(xp.sqrt(mean_square + float(op.eps)), mean_square)
    heads = heads / rms * like(x, op.gain)
    return (heads if op.bias is None else heads + like(x, op.bias)).reshape(x.shape)


def apply_rope(op: Rope, x: Array, positions: np.ndarray) -> Array:
    table, heads, pairs = like(x, op.rotary.table(positions)), as_heads(x, op.head_size), op.pairs
    cos, sin = table[:, None, :, 0], table[:, None, :, 1]
    low, high, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    rotated = low * cos - high * sin, high * cos + low * sin
    return library(x).concatenate([*rotated, rest], -1).reshape(x.shape)


def hadamard(op: Hadamard, x: Array) -> Array:
    x, signs = x if op.order is None else arrays.take(x, op.order, 1), like(x, op.signs)
    rotated = rotate(as_heads(x if op.inverse else x * signs, op.block)).reshape(x.shape)
    return rotated * signs if op.inverse else rotated


def unseen(op: Attention, positions: np.ndarray, keys: int) -> np.ndarray:
    """The mask [positions, keys] of what is in the future, or behind the window."""
    ages = positions[:, None] - np.arange(keys)
    return (ages < 0) | (ages >= min(op.window or keys, keys))


def softmax(scores: Array, sinks: np.ndarray | None = None) -> Array:
    """The softmax of the last axis. A sink takes its share, and is left out of the result."""
    xp = library(scores)
    top = xp.amax(arrays.constant(scores), axis=-1, keepdims=True)
    weights = xp.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total = total + xp.exp((like(scores, sinks) - top).clip(max=80))
    return weights / total


def attend(op: Attention, query: Array, positions: np.ndarray, keys: Array, values: Array) -> Array:
    """Attention for queries of one sequence, whose keys and values start at position 0."""
    xp, kv_heads, size = library(query), op.cache.kv_heads, op.cache.head_size
    hidden = like(query, unseen(op, positions, len(keys))[:, None])
    by_head = (x.reshape(len(x), kv_heads, -1).swapaxes(0, 1) for x in (query, keys, values))
    outputs = []
    for head, (queries, own_keys, own_values) in enumerate(zip(*by_head, strict=True)):
        scores = (queries.reshape(-1, size) * op.scale) @ own_keys.T
        scores = scores.reshape(len(query), -1, len(keys))
        if op.cap:
            scores = UNARY["soft_cap"](scores, op.cap)
        sinks = None if op.sinks is None else op.sinks.reshape(kv_heads, -1, 1)[head]
        weights = softmax(xp.where(hidden, -np.inf, scores), sinks)
        outputs.append((weights.reshape(-1, len(keys)) @ own_values).reshape(len(query), -1))
    return xp.concatenate(outputs, 1)
