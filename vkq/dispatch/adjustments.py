"""Changes to a row's logits before it is sampled: a grammar's mask, and sparse biases."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vkq.weights.packed import ceil_div

MAX_BIASES = 4096  # that a user gives. Penalties add one for each token of the answer.
# The logit of a token that is ruled out. It is finite, as the sampler reports any that is not.
MASKED = np.finfo(np.float32).min
MAX_PENALIZED = np.float32(1e38)  # the repeat penalty stops here, short of both


class Adjustment(NamedTuple):
    allowed: np.ndarray | None  # uint32, with a bit for each token. Missing words count as zeros.
    tokens: np.ndarray  # uint32, with no repeats
    biases: np.ndarray  # float32, for those tokens


Adjust = Callable[[], Sequence[Adjustment | None]]  # for each row's next token

_HEADER_WORDS = 3  # of a row: where its mask is, or 0; where its biases are; how many there are


def packed_bytes(rows: int, vocabulary: int, context: int) -> int:
    """The most that `packed` can give."""
    biases = min(vocabulary, context + MAX_BIASES)
    return 4 * rows * (_HEADER_WORDS + ceil_div(vocabulary, 32) + 2 * biases)


def packed(adjustments: Sequence[Adjustment | None], vocabulary: int) -> np.ndarray:
    """The rows' headers and then their data, as the `adjust_logits` kernels read them."""
    headers, words = (
        np.zeros((len(adjustments), _HEADER_WORDS), np.uint32),
        ceil_div(vocabulary, 32),
    )
    parts, at = [headers.reshape(-1)], headers.size
    for header, one in zip(headers, adjustments, strict=True):
        if one is None:
            continue
        if one.allowed is not None:
            parts += [one.allowed[:words], np.zeros(max(words - len(one.allowed), 0), np.uint32)]
            header[0], at = at, at + words
        parts += [one.tokens, one.biases.view(np.uint32)]
        header[1], header[2], at = at, len(one.tokens), at + 2 * len(one.tokens)
    return np.concatenate(parts)
