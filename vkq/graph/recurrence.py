"""The arithmetic of the recurrent ops, forward and backward, for consecutive tokens of one text.

A forward function takes the state as flat float32, and updates it in place.
"""

from typing import NamedTuple

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library, like
from vkq.graph.functions import UNARY, as_heads, nan_unless_finite
from vkq.graph.ops import GatedDelta, ShortConv

_EPS = 1e-6  # under the root of a query's or a key's length
_TOKENS_AT_ONCE = 32  # going backward, the states of so many are kept, and the rest computed again


def convolve(op: ShortConv, state: Array, x: Array) -> Array:
    earlier = state.reshape(op.taps.shape)[1:]
    inputs = library(x).concatenate([earlier, x])
    earlier[:] = arrays.constant(inputs[len(x) :])
    return sum(tap * inputs[at : at + len(x)] for at, tap in enumerate(like(x, op.taps)))


def through_convolution(op: ShortConv, gradient: np.ndarray) -> np.ndarray:
    return convolve(op, np.zeros(op.state.size, np.float32), gradient[::-1])[::-1]


class _Terms(NamedTuple):
    """The delta rule's inputs, or their gradients. Each is [tokens, value heads, size or 1]."""

    query: Array
    key: Array
    value: Array
    beta: Array
    decay: Array


def gated_delta(op: GatedDelta, state: Array, qkv: Array, b: Array, a: Array) -> Array:
    matrices, outputs = _matrices(op, state) + 0, []  # a copy, as autograd reads it again
    for query, *rest in zip(*_terms(op, qkv, b, a), strict=True):
        matrices = _advanced(matrices, *rest)
        outputs.append(_read(matrices, query))
    state[:] = arrays.constant(matrices).ravel()
    return library(qkv).stack(outputs).reshape(len(qkv), -1)


def through_gated_delta(
    op: GatedDelta, of_out: np.ndarray, qkv: np.ndarray, b: np.ndarray, a: np.ndarray
) -> list[np.ndarray]:
    """The gradients of the inputs, for tokens from position 0."""
    terms, heads = _terms(op, qkv, b, a), op.heads
    of = _through_rule(op, terms, as_heads(of_out, heads.value_size))
    sharing = np.eye(heads.keys, dtype=np.float32)[:, heads.key_of_value]
    query, key, _ = _split(op, qkv)
    of_qkv = (
        _through_unit(query, sharing @ of.query) * heads.key_size**-0.5,
        _through_unit(key, sharing @ of.key),
        of.value,
    )
    return [
        np.concatenate([part.reshape(len(qkv), -1) for part in of_qkv], 1),
        (of.beta * terms.beta * (1 - terms.beta))[..., 0],
        (of.decay * terms.decay)[..., 0] * op.rates * UNARY["sigmoid"](a + op.bias, 1),
    ]


def _through_rule(op: GatedDelta, terms: _Terms, of_out: np.ndarray) -> _Terms:
    matrices = _matrices(op, np.zeros(op.state.size, np.float32))
    of, of_state, kept = _Terms(*map(np.zeros_like, terms)), np.zeros_like(matrices), {}
    for at in range(len(of_out)):
        if at % _TOKENS_AT_ONCE == 0:
            kept[at] = matrices
        matrices = _advanced(matrices, *(term[at] for term in terms[1:]))
    for start in reversed(kept):
        span, states = range(start, min(start + _TOKENS_AT_ONCE, len(of_out))), [kept[start]]
        for at in span:
            states.append(_advanced(states[-1], *(term[at] for term in terms[1:])))
        for at in reversed(span):
            query, key, value, beta, decay = (term[at] for term in terms)
            after, before = states.pop(), states[-1]
            error = value - decay * _read(before, key)
            of_state += _outer(query, of_out[at])
            of_update = _read(of_state, key)
            of.query[at] = _read(after.swapaxes(1, 2), of_out[at])
            of.value[at], of.beta[at, :, 0] = beta * of_update, (of_update * error).sum(1)
            of.key[at] = _read(of_state.swapaxes(1, 2), beta * error)
            of.key[at] -= decay * _read(before.swapaxes(1, 2), of.value[at])
            of_state -= _outer(key, of.value[at])
            of.decay[at, :, 0] = np.einsum("hkv,hkv->h", of_state, before)
            of_state *= decay[..., None]
    return of


def _advanced(matrices: Array, key: Array, value: Array, beta: Array, decay: Array) -> Array:
    decayed = matrices * decay[..., None]
    return decayed + _outer(key, beta * (value - _read(decayed, key)))


def _terms(op: GatedDelta, qkv: Array, b: Array, a: Array) -> _Terms:
    xp, (query, key, value) = library(qkv), _split(op, qkv)
    units = query / _length(query) * op.heads.key_size**-0.5, key / _length(key)
    query, key = (arrays.take(each, op.heads.key_of_value, 1) for each in units)
    softplus = xp.logaddexp(xp.zeros_like(a), a + like(a, op.bias))
    decay = nan_unless_finite(xp.exp(like(a, op.rates) * softplus), a)
    return _Terms(query, key, value, UNARY["sigmoid"](b, 1)[..., None], decay[..., None])


def _split(op: GatedDelta, qkv: Array) -> tuple[Array, Array, Array]:
    size, width = op.heads.key_size, op.heads.keys * op.heads.key_size
    query, key, value = qkv[:, :width], qkv[:, width : 2 * width], qkv[:, 2 * width :]
    return as_heads(query, size), as_heads(key, size), as_heads(value, op.heads.value_size)


def _matrices(op: GatedDelta, state: Array) -> Array:
    return state.reshape(op.heads.values, op.heads.key_size, op.heads.value_size)


def _read(matrices: Array, vectors: Array) -> Array:
    return (vectors[:, None] @ matrices)[:, 0]


def _outer(left: Array, right: Array) -> Array:
    return left[:, :, None] * right[:, None]


def _length(x: Array) -> Array:
    squares = (x * x).sum(axis=-1, keepdims=True)
    return nan_unless_finite(library(x).sqrt(squares + _EPS), squares)


def _through_unit(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    length = _length(x)
    return (gradient - x * (gradient * x).sum(-1, keepdims=True) / length**2) / length
