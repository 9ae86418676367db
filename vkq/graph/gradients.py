"""The backward arithmetic of the ops: from the gradient of an output, those of the inputs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vkq.graph.functions import BINARY, QUERIES_AT_ONCE, UNARY, as_heads, hadamard, softmax, unseen
from vkq.graph.ops import Attention, Binary, BinaryFunction, Hadamard, Norm, Slice, Unary

_STEP = np.float32(1 / 128)

Pair = tuple[np.ndarray, np.ndarray]

_BINARY: dict[BinaryFunction, Callable[[np.ndarray, np.ndarray, np.ndarray], Pair]] = {
    "add": lambda gradient, a, b: (gradient, gradient),
    "subtract": lambda gradient, a, b: (gradient, -gradient),
    "multiply": lambda gradient, a, b: (gradient * b, gradient * a),
    "clamped_swiglu": lambda gradient, a, b: (
        gradient * _slope(lambda x: BINARY["clamped_swiglu"](x, b), a),
        gradient * _slope(lambda x: BINARY["clamped_swiglu"](a, x), b),
    ),
}


def through_unary(op: Unary, gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
    if op.function == "scale":  # exactly, as an embedding's or a residual's input may be huge
        return gradient * op.constant
    return gradient * _slope(lambda x: UNARY[op.function](x, op.constant), x)


def _slope(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """A central difference is close enough, and serves any function."""
    return (function(x + _STEP) - function(x - _STEP)) / (2 * _STEP)


def through_binary(op: Binary, gradient: np.ndarray, a: np.ndarray, b: np.ndarray) -> Pair:
    of_a, of_b = _BINARY[op.function](gradient, a, b)
    return of_a, of_b if b.shape == a.shape else of_b.sum(1, keepdims=True)


def through_slice(op: Slice, gradient: np.ndarray) -> np.ndarray:
    return np.pad(gradient, ((0, 0), (op.start, op.inputs[0].width - op.start - op.out.width)))


def through_norm(op: Norm, gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
    shape, gradient, x = x.shape, as_heads(gradient, op.size) * op.gain, as_heads(x, op.size)
    if op.bias is not None:
        x, gradient = (a - a.mean(-1, keepdims=True) for a in (x, gradient))
    mean_square = np.square(x).mean(-1, keepdims=True) + np.float32(op.eps)
    along = (gradient * x).mean(-1, keepdims=True) / mean_square
    return ((gradient - x * along) / np.sqrt(mean_square)).reshape(shape)


def through_hadamard(op: Hadamard, gradient: np.ndarray) -> np.ndarray:
    gathered = hadamard(replace(op, order=None, inverse=not op.inverse), gradient)
    return gathered if op.order is None else gathered[:, np.argsort(op.order)]


def through_attention(
    op: Attention,
    of_out: np.ndarray,
    out: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The gradients of the queries, keys and values of one run of tokens from position 0."""
    length, scale = len(query), np.float32(op.scale)
    # All become [kv_heads, queries for each or 1, positions, head_size].
    query, keys, values, out, of_out = (
        a.reshape(length, op.cache.kv_heads, -1, op.cache.head_size).transpose(1, 2, 0, 3)
        for a in (query * scale, keys, values, out, of_out)
    )
    sinks = None if op.sinks is None else op.sinks.reshape(op.cache.kv_heads, -1, 1, 1)
    of_query, of_keys, of_values = (np.zeros(a.shape, np.float32) for a in (query, keys, values))
    for start in range(0, length, QUERIES_AT_ONCE):
        stop = min(start + QUERIES_AT_ONCE, length)
        rows, seen = np.s_[:, :, start:stop], np.s_[:, :, :stop]
        scores = query[rows] @ keys[seen].swapaxes(2, 3)
        if op.cap:
            scores = UNARY["soft_cap"](scores, op.cap)
        hidden = unseen(op, np.arange(start, stop), stop)
        masked = scores + np.where(hidden, np.float32(-np.inf), np.float32(0))
        shares = softmax(masked, sinks)
        shares[shares < 1e-12] = 0  # subnormal numbers are very slow to multiply
        of_scores = of_out[rows] @ values[seen].swapaxes(2, 3)
        of_scores -= (of_out[rows] * out[rows]).sum(-1, keepdims=True)
        of_scores *= shares
        if op.cap:
            of_scores *= 1 - np.square(scores / op.cap)
        of_query[rows] = of_scores @ keys[seen] * scale
        of_keys[seen] += (of_scores.swapaxes(2, 3) @ query[rows]).sum(1, keepdims=True)
        of_values[seen] += (shares.swapaxes(2, 3) @ of_out[rows]).sum(1, keepdims=True)
    found = of_query, of_keys, of_values
    return tuple(a.transpose(2, 0, 1, 3).reshape(length, -1) for a in found)
