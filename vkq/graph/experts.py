"""The arithmetic of a mixture of experts, forward and backward."""

from collections.abc import Callable, Iterator

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library, like, to_numpy
from vkq.graph.functions import UNARY, nan_unless_finite, softmax
from vkq.graph.ops import ExpertMatmul, Route
from vkq.weights.projection import Projection

# Multiplies by a projection's matrix, or by these of its rows.
Product = Callable[[Array, Projection, range | None], Array]

_SIGMOID_EPS = 1e-6  # sigmoids may all be zero, unlike the parts of a softmax


def route(op: Route, scores: Array) -> Array:
    xp, (weights, eps) = library(scores), _weights(op, scores)
    keys = to_numpy(weights) + op.bias if op.gating == "sigmoid" else to_numpy(scores)
    ids = np.argsort(-keys, 1, kind="stable")[:, : op.experts.used]
    chosen = weights[like(scores, np.arange(len(ids))[:, None]), like(scores, ids)]
    if op.normalize:
        chosen = chosen / (chosen.sum(axis=1, keepdims=True) + eps)
    largest = xp.amax(abs(scores), axis=1, keepdims=True)
    chosen = nan_unless_finite(chosen * like(scores, op.scales[ids]), largest)
    return xp.concatenate([like(scores, ids.astype(np.float32)), chosen], 1)


def _weights(op: Route, scores: Array) -> tuple[Array, float]:
    if op.gating == "sigmoid":
        return UNARY["sigmoid"](scores, 1), _SIGMOID_EPS
    return softmax(scores), 0


def chosen_ids(choices: Array) -> np.ndarray:
    """The ids [tokens, used] in a `Route`'s output."""
    return to_numpy(choices[:, : choices.shape[1] // 2]).astype(int)


def rows_of(op: ExpertMatmul, expert: int) -> range:
    rows = op.projection.rows // op.experts.count
    return range(expert * rows, (expert + 1) * rows)


def multiply(op: ExpertMatmul, product: Product, x: Array, choices: Array) -> Array:
    inputs = x.reshape(-1, op.input_width)
    sharing = op.experts.used if op.shared_input else 1
    return _by_expert(op, product, inputs, sharing, choices).reshape(len(x), -1)


def _by_expert(op: ExpertMatmul, product: Product, x: Array, sharing: int, choices: Array) -> Array:
    """A product for each choice. `sharing` choices in a row read one row of `x`."""
    ids = chosen_ids(choices).ravel()
    order = np.argsort(ids, kind="stable")
    gathered = arrays.take(x, order // sharing, 0)

    def parts() -> Iterator[Array]:
        found = np.unique(ids[order], return_index=True, return_counts=True)
        for expert, start, count in np.transpose(found).tolist():
            yield product(gathered[start : start + count], op.projection, rows_of(op, expert))

    return arrays.take(library(x).concatenate(list(parts())), np.argsort(order), 0)


def combine(x: Array, choices: Array) -> Array:
    used = choices.shape[1] // 2
    return (x.reshape(len(x), used, -1) * choices[:, used:, None]).sum(1)


def through_route(op: Route, gradient: np.ndarray, out: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The gradient of the scores. It comes through the weights, as the choice has none."""
    ids, (weights, eps) = chosen_ids(out), _weights(op, x)
    chosen = np.take_along_axis(weights, ids, 1)
    of_chosen = gradient[:, op.experts.used :] * op.scales[ids]
    if op.normalize:
        total = chosen.sum(1, keepdims=True) + eps
        of_chosen = (of_chosen - (of_chosen * chosen).sum(1, keepdims=True) / total) / total
    found = np.zeros_like(x)
    np.put_along_axis(found, ids, of_chosen * chosen, 1)
    return found - weights * (found if op.gating == "sigmoid" else found.sum(1, keepdims=True))


def through_multiply(
    op: ExpertMatmul, transposed: Product, gradient: np.ndarray, choices: np.ndarray
) -> list[np.ndarray]:
    tokens, used = len(gradient), op.experts.used
    found = _by_expert(op, transposed, gradient.reshape(tokens * used, -1), 1, choices)
    found = found.reshape(tokens, used, -1)
    return [found.sum(1) if op.shared_input else found.reshape(tokens, -1), np.zeros_like(choices)]


def through_combine(gradient: np.ndarray, x: np.ndarray, choices: np.ndarray) -> list[np.ndarray]:
    used = choices.shape[1] // 2
    of_weights = (x.reshape(len(x), used, -1) * gradient[:, None]).sum(2)
    of_x = gradient[:, None] * choices[:, used:, None]
    return [of_x.reshape(x.shape), np.pad(of_weights, ((0, 0), (used, 0)))]
