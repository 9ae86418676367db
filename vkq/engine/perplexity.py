"""Perplexity by llama-perplexity's method, so that the two figures can be compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def split(ids: Sequence[int], size: int, limit: int | None, bos: int | None) -> list[list[int]]:
    """The first `limit` whole chunks. Where texts open with `bos`, it replaces each first token."""
    if size < _MIN_CHUNK:
        raise InputError(f"perplexity needs a context of {_MIN_CHUNK} or more, not {size}")
    if len(ids) < size:
        raise InputError(
            f"the text has {len(ids)} tokens but one chunk takes {size}: "
            "use a longer text, or a smaller context"
        )
    starts = range(0, len(ids) - size + 1, size)[:limit]
    return [[ids[at] if bos is None else bos, *ids[at + 1 : at + size]] for at in starts]


def perplexity(
    engine: Engine,
    chunks: Sequence[Sequence[int]],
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
