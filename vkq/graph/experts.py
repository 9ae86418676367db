"""The arithmetic of a mixture of experts."""

import numpy as np

from vkq.graph.functions import UNARY, nan_unless_finite
from vkq.graph.ops import ExpertMatmul, Route
from vkq.weights.float_cache import FloatCache

_SIGMOID_EPS = np.float32(1e-6)  # sigmoids may all be zero, unlike the parts of a softmax


def route(op: Route, scores: np.ndarray) -> np.ndarray:
    if op.gating == "sigmoid":
        weights = UNARY["sigmoid"](scores, 1)
        keys, eps = weights + op.bias, _SIGMOID_EPS
    else:
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        keys, eps = scores, np.float32(0)
    ids = np.argsort(-keys, 1, kind="stable")[:, : op.experts.used]
    chosen = np.take_along_axis(weights, ids, 1)
    if op.normalize:
        chosen /= chosen.sum(1, keepdims=True) + eps
    chosen = nan_unless_finite(chosen * op.scales[ids], np.abs(scores).max(1, keepdims=True))
    return np.concatenate([ids, chosen], 1, dtype=np.float32)


def multiply(
    op: ExpertMatmul, weights: FloatCache, x: np.ndarray, choices: np.ndarray
) -> np.ndarray:
    used, rows = op.experts.used, op.projection.rows // op.experts.count
    ids, inputs = choices[:, :used].astype(int).ravel(), x.reshape(-1, op.input_width)
    out = np.empty((len(ids), rows), np.float32)
    for expert in np.unique(ids).tolist():
        (own,) = np.nonzero(ids == expert)
        source = inputs[own // used if op.shared_input else own]
        out[own] = weights.project(source, op.projection, range(expert * rows, (expert + 1) * rows))
    return out.reshape(len(x), -1)


def combine(x: np.ndarray, choices: np.ndarray) -> np.ndarray:
    used = choices.shape[1] // 2
    return (x.reshape(len(x), used, -1) * choices[:, used:, None]).sum(1)
