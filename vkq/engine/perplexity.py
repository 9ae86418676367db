"""Perplexity by llama-perplexity's method, so that the two figures can be compared."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from vkq.engine.engine import Engine
from vkq.errors import InputError

_MIN_CHUNK = 3  # a shorter one has no token to score


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    chunks: int
    scored_tokens: int


def split(ids: Iterable[int], size: int, limit: int | None, bos: int | None) -> np.ndarray:
    """The first `limit` whole chunks, as int32 [chunks, size]. No more ids are taken than that.

    Where texts open with `bos`, it replaces each first token.
    """
    if size < _MIN_CHUNK:
        raise InputError(f"perplexity needs a context of {_MIN_CHUNK} or more, not {size}")
    taken = np.fromiter(islice(ids, limit and min(limit * size, sys.maxsize)), np.int32)
    if len(taken) < size:
        raise InputError(
            f"the text has {len(taken)} tokens but one chunk takes {size}: "
            "use a longer text, or a smaller context"
        )
    chunks = taken[: len(taken) // size * size].reshape(-1, size)
    if bos is not None:
        chunks[:, 0] = bos
    return chunks


def perplexity(
    engine: Engine,
    chunks: Sequence[Sequence[int]] | np.ndarray,
    report: Callable[[int, int], None] | None = None,
) -> Perplexity:
    """Scores the second half of each chunk, where every token has half a chunk of context."""
    losses = []
    for done, chunk in enumerate(chunks, 1):
        first = len(chunk) // 2
        for logits, target in zip(engine.logits(chunk, first), chunk[first + 1 :], strict=False):
            shifted = logits - logits.max()
            losses.append(np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[target])
        if report:
            report(done, len(chunks))
    value = float(np.exp(np.mean(losses)))
    error = value * float(np.std(losses)) / max(1, len(losses) - 1) ** 0.5
    return Perplexity(value, error, len(chunks), len(losses))
