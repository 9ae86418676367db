"""Backpropagation to each projection's output, which tells how much an error there matters.

The loss is that of tokens drawn from the model's own predictions. The mean square of its gradient
is then the Fisher information: the curvature of the KL divergence from the original.
"""

from collections.abc import Mapping

import numpy as np

from vkq.backends.numpy.functions import ACTIVATIONS, normalize, turn
from vkq.backends.numpy.weights import Weights
from vkq.graph.ops import Activate, Activation, Add, Attention, Gate, Heads, Linear, Norm
from vkq.quantize.basis import float_slices
from vkq.quantize.calibrate.blocks import QUERIES_AT_ONCE, Live, Stage, keys_and_values
from vkq.weights.projection import Projection

_NUDGE = np.float32(1 / 128)


def from_head(head: Linear, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The gradient at the end of the residual stream, for one chunk."""
    (projection,) = head.projections
    odds = Weights(cap=0).project(normalize(x, head.norm) if head.norm else x, projection)
    for row in odds:
        np.exp(row - row.max(), out=row)
        mass = np.cumsum(row, dtype=np.float64)
        row /= np.float32(mass[-1])
        row[min(int(np.searchsorted(mass, random.random() * mass[-1])), len(row) - 1)] -= 1
    gradient, start = np.zeros_like(x), 0
    for part in float_slices(projection, x.shape[1]):
        gradient += odds[:, start : start + len(part)] @ part
        start += len(part)
    return _through_norm(gradient, x, head.norm)


def through_stage(
    stage: Stage, live: Live, gradient: np.ndarray, floats: Mapping[Projection, np.ndarray]
) -> Live:
    """From the gradient of the stage's output, that of everything in `live`."""
    gradients: Live = {stage.out: gradient}
    for step in reversed(stage.steps):
        if isinstance(step, Attention):
            _through_attention(step, live, gradients)
            continue
        source = step[0].source
        total = np.zeros_like(live[source])
        for op in reversed(step):
            gradients[op] = _through_finish(op, live, gradients)
            total += gradients[op] @ floats[op.projections[0]]
        total = _through_norm(total, live[source], step[0].norm)
        gradients[source] = gradients.get(source, 0) + total
    return gradients


def _through_finish(op: Linear, live: Live, gradients: Live) -> np.ndarray:
    gradient = gradients[op.out or op.finish]
    match op.finish:
        case Add(residual):
            gradients[residual] = gradient
        case Activate(activation):
            return gradient * _slope(activation, live[op])
        case Gate(activation, gate):
            gradients[gate] = gradient * live[op] * _slope(activation, live[gate])
            return gradient * ACTIVATIONS[activation](live[gate])
        case Heads(layer, part) if part != "v":
            shape = len(gradient), -1, layer.head_size
            heads = turn(gradient.reshape(shape), layer.rope.table(-np.arange(len(gradient))))
            norm = layer.head_norms["qk".index(part)] if layer.head_norms else None
            return _through_norm(heads, live[op].reshape(shape), norm).reshape(gradient.shape)
    return gradient


def _slope(activation: Activation, x: np.ndarray) -> np.ndarray:
    """A central difference is close enough, and serves any activation."""
    function = ACTIVATIONS[activation]
    return (function(x + _NUDGE) - function(x - _NUDGE)) / (2 * _NUDGE)


def _through_norm(gradient: np.ndarray, x: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return gradient
    gradient = gradient * norm.gain
    if norm.bias is not None:
        x, gradient = (a - a.mean(-1, keepdims=True) for a in (x, gradient))
    mean_square = np.square(x).mean(-1, keepdims=True) + np.float32(norm.eps)
    along = (gradient * x).mean(-1, keepdims=True) / mean_square
    return (gradient - x * along) / np.sqrt(mean_square)


def _through_attention(op: Attention, live: Live, gradients: Live) -> None:
    layer, length = op.layer, len(live[op.query])
    scale = np.float32(layer.head_size**-0.5)
    # All are [kv_heads, queries for each or 1, positions, head_size].
    keys, values = (a.swapaxes(0, 1)[:, None] for a in keys_and_values(op, live))
    query, out, of_out = (
        a.reshape(length, layer.kv_heads, -1, layer.head_size).transpose(1, 2, 0, 3)
        for a in (live[op.query] * scale, live[op.out], gradients[op.out])
    )
    of_query, of_keys, of_values = (np.zeros(a.shape, np.float32) for a in (query, keys, values))
    for start in range(0, length, QUERIES_AT_ONCE):
        stop = min(start + QUERIES_AT_ONCE, length)
        rows, seen = np.s_[:, :, start:stop], np.s_[:, :, :stop]
        ages = np.arange(start, stop)[:, None] - np.arange(stop)
        unseen = (ages < 0) | (ages >= min(layer.window or stop, stop))
        scores = query[rows] @ keys[seen].swapaxes(2, 3)
        scores += np.where(unseen, np.float32(-np.inf), np.float32(0))
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        shares[shares < 1e-12] = 0  # subnormal numbers are very slow to multiply
        of_scores = of_out[rows] @ values[seen].swapaxes(2, 3)
        of_scores -= (of_out[rows] * out[rows]).sum(-1, keepdims=True)
        of_scores *= shares
        of_query[rows] = of_scores @ keys[seen] * scale
        of_keys[seen] += (of_scores.swapaxes(2, 3) @ query[rows]).sum(1, keepdims=True)
        of_values[seen] += (shares.swapaxes(2, 3) @ of_out[rows]).sum(1, keepdims=True)
    found = {op.query: of_query, Heads(layer, "k"): of_keys, Heads(layer, "v"): of_values}
    gradients |= {key: a.transpose(2, 0, 1, 3).reshape(length, -1) for key, a in found.items()}
