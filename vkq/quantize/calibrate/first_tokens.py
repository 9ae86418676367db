"""Chunks in which every token begins a text of its own.

A model turns its first token into an attention sink, by a path that no other token takes. A text
shows that path once for each chunk, which is too seldom: at 2 bits some first tokens then make no
sink, and all that follows them is lost.
"""

from dataclasses import replace

import numpy as np

from vkq.arrays import Array, library
from vkq.graph import functions
from vkq.graph.ops import Attention, Recurrent, Value
from vkq.graph.reference import Context, Live, Rule

GAIN = 0.35  # of each such token, as a text has few of them


class FirstTokens(dict[Value, Array]):
    """The values of such a chunk."""


class _Alone(Context):
    def attend(self, op: Attention, query: Array, keys: Array, values: Array) -> Array:
        return functions.attend(replace(op, window=1), query, np.arange(len(query)), keys, values)

    def recur(self, op: Recurrent, rule: Rule, *inputs: Array) -> Array:
        tokens = ([x[None] for x in rows] for rows in zip(*inputs, strict=True))
        outputs = [Context.recur(self, op, rule, *each) for each in tokens]
        return library(inputs[0]).concatenate(outputs)


def context_for(live: Live, context: Context) -> Context:
    if not isinstance(live, FirstTokens):
        return context
    return _Alone(context.tokens, np.zeros_like(context.positions), context.weights, context.put)


def with_first_tokens(chunks: np.ndarray) -> tuple[np.ndarray, list[type[Live]]]:
    """The chunks, with one of first tokens in each half, and the type of each chunk's values.

    None is added where every text begins with one token.
    """
    kinds: list[type[Live]] = [dict] * len(chunks)
    if not np.ptp(chunks[:, 0]):
        return chunks, kinds
    first, last, *_ = np.random.default_rng(0).permutation(chunks.ravel()).reshape(chunks.shape)
    return np.vstack([first, chunks, last]), [FirstTokens, *kinds, FirstTokens]
