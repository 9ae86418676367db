"""How far two models are apart: in their weights, and in what they predict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vkq.engine.engine import Engine
from vkq.errors import InputError
from vkq.graph.graph import Graph
from vkq.quantize.basis import float_slices, float_weights
from vkq.quantize.hidden_units import HiddenUnits, hidden_units
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection

Chunks = Sequence[Sequence[int]]
_Move = tuple[np.ndarray, int]  # where B has each of A's hidden units, and along which axis

_TELLING_COLUMNS = 128  # of each matrix, by which a hidden unit is recognized
_UNITS_AT_ONCE = 1024
_IN_PLACE = 0.25  # if this share of the units are found where they were, none were moved
_MATCHED = 0.8  # of the units must have a match of their own. Unrelated weights give 0.63.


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
    """The difference of each matrix, with its transform and any sorting of its units undone."""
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
    moves = dict(_moves(a, b))
    return [
        _difference(ours, theirs, inputs, moves.get(theirs))
        for (ours, inputs), (theirs, _) in pairs
    ]


def _moves(a: Graph, b: Graph) -> Iterator[tuple[Projection, _Move]]:
    """B's matrices whose hidden units are in another order than A's."""
    every = ([units for layer in g.layers for units in hidden_units(layer)] for g in (a, b))
    for ours, theirs in zip(*every, strict=False):
        known, others = _signatures(ours), _signatures(theirs)
        if known.shape == others.shape and (places := _places(known, others)) is not None:
            yield from ((op.projection, (places, 0)) for op in theirs.writers)
            yield theirs.reader.projection, (places, 1)


def _places(known: np.ndarray, others: np.ndarray) -> np.ndarray | None:
    """Where each known signature is among the others. None unless those are the same, reordered."""
    count = min(np.count_nonzero(one.any(1)) for one in (known, others))  # pruned units are zeros
    first = (known[:_UNITS_AT_ONCE] @ others.T).argmax(1)
    if (first == np.arange(len(first))).mean() >= _IN_PLACE * count / len(known):
        return None
    parts = np.split(known, range(_UNITS_AT_ONCE, len(known), _UNITS_AT_ONCE))
    best = np.concatenate([(part @ others.T).argmax(1) for part in parts])
    # A place goes to the unit that is most like it, and the other units share out the rest.
    order = np.argsort(-np.einsum("ij,ij->i", known, others[best]), kind="stable")[:count]
    taken, winners = np.unique(best[order], return_index=True)
    if len(taken) < _MATCHED * count:
        return None
    places = np.full(len(known), -1)
    places[order[winners]] = taken
    places[places < 0] = np.setdiff1d(np.arange(len(known)), taken)
    return places


def _signatures(units: HiddenUnits) -> np.ndarray:
    """Some of each unit's weights, at unit length."""
    parts = []
    for op in units.writers:
        slices = float_slices(op.projection, op.input_width)
        parts.append(np.concatenate([rows[:, :_TELLING_COLUMNS].copy() for rows in slices]))
    weights = np.hstack(parts)
    return np.asarray(weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-30))


def _matrices(graph: Graph) -> list[tuple[Projection, int]]:
    tables, hidden = graph.vocabulary_projections(), graph.hidden.width
    return [(tables[0], hidden), *graph.block_projections(), (tables[-1], hidden)]


def _difference(a: Projection, b: Projection, inputs: int, move: _Move | None) -> Difference:
    if move:
        b = Projection(b.name, DenseMatrix(float_weights(b, inputs).take(*move)))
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
