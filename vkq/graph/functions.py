"""The arithmetic of the ops, in float32."""

from collections.abc import Callable

import numpy as np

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
UNARY: dict[UnaryFunction, Callable[[np.ndarray, float], np.ndarray]] = {
    "silu": lambda x, _: x / (1 + np.exp(-x)),
    "relu2": lambda x, _: np.maximum(x, 0) * x,
    "gelu_tanh": lambda x, _: (
        0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    ),
    "sigmoid": lambda x, _: nan_unless_finite(1 / (1 + np.exp(-x)), x),
    "scale": lambda x, factor: x * factor,
    "soft_cap": lambda x, cap: nan_unless_finite(cap * np.tanh(x / cap), x),
}
BINARY: dict[BinaryFunction, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "clamped_swiglu": lambda gate, up: nan_unless_finite(_clamped_swiglu(gate, up), gate + up),
}


def _clamped_swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = np.minimum(gate, SWIGLU_LIMIT)
    return gate / (1 + np.exp(-SWIGLU_ALPHA * gate)) * (up.clip(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def nan_unless_finite(result: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The result of an op that would hide an overflow, which must reach the logits."""
    return np.where(np.isfinite(source), result, np.nan)


def as_heads(x: np.ndarray, size: int) -> np.ndarray:
    return x.reshape(len(x), x.shape[1] // size, size)


def normalize(op: Norm, x: np.ndarray) -> np.ndarray:
    heads = as_heads(x, op.size)
    if op.bias is not None:
        heads = heads - heads.mean(-1, keepdims=True)
    mean_square = np.square(heads).mean(-1, keepdims=True)
    rms = nan_unless_finite(np.sqrt(mean_square + np.float32(op.eps)), mean_square)
    heads = heads / rms * op.gain
    return (heads if op.bias is None else heads + op.bias).reshape(x.shape)


def apply_rope(op: Rope, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    table = op.rotary.table(positions)
    cos, sin = table[:, None, :, 0], table[:, None, :, 1]
    low, high, rest = np.split(as_heads(x, op.head_size), [op.pairs, 2 * op.pairs], -1)
    rotated = low * cos - high * sin, high * cos + low * sin
    return np.concatenate([*rotated, rest], -1).reshape(x.shape)


def hadamard(op: Hadamard, x: np.ndarray) -> np.ndarray:
    x = x if op.order is None else x[:, op.order]
    rotated = rotate(as_heads(x if op.inverse else x * op.signs, op.block)).reshape(x.shape)
    return rotated * op.signs if op.inverse else rotated


def unseen(op: Attention, positions: np.ndarray, keys: int) -> np.ndarray:
    """The mask [positions, keys] of what is in the future, or behind the window."""
    ages = positions[:, None] - np.arange(keys)
    return (ages < 0) | (ages >= min(op.window or keys, keys))


def softmax(scores: np.ndarray, sinks: np.ndarray | None) -> np.ndarray:
    """The softmax of the last axis. A sink takes its share, and is left out of the result."""
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    weights /= weights.sum(-1, keepdims=True) + (
        0 if sinks is None else np.exp(np.minimum(sinks - top, 80))
    )
    return weights


def attend(
    op: Attention, query: np.ndarray, positions: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Attention for queries of one sequence, whose keys and values start at position 0."""
    kv_heads, size = op.cache.kv_heads, op.cache.head_size
    grouped = query.reshape(len(query), kv_heads, -1, size)
    keys, values = as_heads(keys, size), as_heads(values, size)
    hidden, out = unseen(op, positions, len(keys))[:, None], np.empty_like(grouped)
    for head in range(kv_heads):
        queries = grouped[:, head].reshape(-1, size) * op.scale
        scores = (queries @ keys[:, head].T).reshape(len(query), -1, len(keys))
        if op.cap:
            scores = UNARY["soft_cap"](scores, op.cap)
        scores = np.where(hidden, np.float32(-np.inf), scores)
        weights = softmax(
            scores, None if op.sinks is None else op.sinks.reshape(kv_heads, -1, 1)[head]
        )
        mixed = weights.reshape(-1, len(keys)) @ values[:, head]
        out[:, head] = mixed.reshape(len(query), -1, size)
    return out.reshape(query.shape)
