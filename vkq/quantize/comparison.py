"""How far two models are apart: in their weights, and in what they predict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vkq.engine.engine import Engine
from vkq.errors import InputError
from vkq.graph.graph import Graph
from vkq.quantize.basis import float_slices
from vkq.weights.projection import Projection

Chunks = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Divergence:
    kl_divergence: float  # of B from A, in nats for each token
    top1_agreement: float
    perplexity_a: float
    perplexity_b: float
    scored_tokens: int


@dataclass(frozen=True)
class Difference:
    name: str
    cosine: float
    relative_l2: float  # |B - A| / |A|
    largest_difference: float


def scored_logits(engine: Engine, chunks: Chunks) -> Iterator[np.ndarray]:
    """Each chunk's logits, at the positions that perplexity scores."""
    return (engine.logits(chunk, len(chunk) // 2)[:-1] for chunk in chunks)


def divergence(
    a: Iterable[np.ndarray],
    b: Iterable[np.ndarray],
    chunks: Chunks,
    report: Callable[[int, int], None],
) -> Divergence:
    """How far B's predictions are from A's, given each model's `scored_logits`."""
    scores = []
    for done, (chunk, *logits) in enumerate(zip(chunks, a, b, strict=True), 1):
        for target, *rows in zip(chunk[len(chunk) // 2 + 1 :], *logits, strict=True):
            p, q = map(_log_softmax, rows)
            scores.append(
                ((np.exp(p) * (p - q)).sum(), p.argmax() == q.argmax(), p[target], q[target])
            )
        report(done, len(chunks))
    kl, agreement, of_a, of_b = np.mean(scores, 0).tolist()
    return Divergence(
        max(kl, 0.0), agreement, float(np.exp(-of_a)), float(np.exp(-of_b)), len(scores)
    )


def differences(a: Graph, b: Graph) -> list[Difference]:
    """The difference of each matrix, with its rotation, permutation and smoothing undone."""
    first, second = _matrices(a), _matrices(b)
    if len(first) != len(second):
        raise InputError(
            f"the models have {len(first)} and {len(second)} matrices: "
            "compare two versions of one model"
        )
    pairs = dict.fromkeys(zip(first, second, strict=True))  # a head that both tie comes once
    for (ours, inputs), (theirs, other_inputs) in pairs:
        if (ours.rows, inputs) != (theirs.rows, other_inputs):
            raise InputError(
                f"tensor {ours.name} is {ours.rows} x {inputs} in one model and "
                f"{theirs.rows} x {other_inputs} in the other: compare two versions of one model"
            )
    return [_difference(ours, theirs, inputs) for (ours, inputs), (theirs, _) in pairs]


def _matrices(graph: Graph) -> list[tuple[Projection, int]]:
    tables, hidden = graph.vocabulary_projections(), graph.hidden.width
    return [(tables[0], hidden), *graph.block_projections(), (tables[-1], hidden)]


def _difference(a: Projection, b: Projection, inputs: int) -> Difference:
    sums, largest = np.zeros(4), 0.0
    for ours, theirs in zip(float_slices(a, inputs), float_slices(b, inputs), strict=True):
        gap = theirs - ours
        pairs = (ours, ours), (theirs, theirs), (ours, theirs), (gap, gap)
        sums += [np.einsum("ij,ij->", x, y, dtype=np.float64) for x, y in pairs]
        largest = max(largest, float(np.abs(gap).max()))
    aa, bb, ab, gaps = sums.tolist()
    cosine = min(ab / (aa * bb) ** 0.5, 1.0) if aa and bb else float(aa == bb)
    return Difference(a.name, cosine, (gaps / (aa or bb or 1)) ** 0.5, largest)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
