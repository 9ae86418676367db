"""The second pass: fits each matrix to the float model's outputs, from the quantized one's inputs.

So a matrix also undoes what it can of the errors before it, those of rounded activations included.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vkq import arrays
from vkq.arrays import Array, to_numpy
from vkq.graph.experts import chosen_ids, rows_of
from vkq.graph.graph import Block, InputGroup
from vkq.graph.ops import ExpertMatmul, Linear, Op, Route, Value
from vkq.graph.reference import Live, evaluate
from vkq.quantize.basis import in_basis
from vkq.quantize.calibrate.blocks import (
    Stream,
    input_of,
    length_of,
    projections_of,
    residual_of,
    token_gains,
    width_of,
)
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.first_tokens import context_for
from vkq.quantize.gptq import Factor
from vkq.quantize.matrices import with_finite_scales
from vkq.weights.packed import PackedMatrix, round_up, stack_packed
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

# A quantizer takes some of a matrix's rows, their weights in the transform's basis, their input's
# Hessian factor, and the drift. Further settings are keywords.
Quantizer = Callable[..., PackedMatrix]

_BORROWED = 0.25  # tokens for each column, that an expert's Hessian takes from that of all tokens


@dataclass(frozen=True)
class Recipe:
    """How to quantize the projections that read one input."""

    transform: InputTransform
    width: int
    quantizers: Sequence[Quantizer]


def fit_layer(
    device: Device,
    layer: Block,
    floats: Stream,
    rounded: Stream,
    carried: Sequence[Value],
    recipes: Mapping[InputGroup, Recipe],
) -> list[Projection]:
    """The layer's new projections. Those with no recipe stay as they are.

    The streams are the input of the float model's layer and of the quantized one's. They become
    their outputs, which are the values `carried`.
    """
    groups = {op: group for group in layer.input_groups if group in recipes for op in group}
    fitted: list[Projection] = []
    # A gated MLP holds under three of its widest values. Experts' tokens are sorted on the host.
    size = 3 * 4 * max(op.out.width for op in layer.ops) * length_of(floats) * 2 * len(floats)
    keep = device.put if device.has_room(size) and not layer.find(Route) else to_numpy
    run = partial(_run, device, keep)
    _move(floats + rounded, keep)
    for op in layer.ops:
        spent = {v for v in op.inputs if layer.readers[v][-1] is op}.difference(carried)
        if isinstance(op, Route):  # an expert's target must be that of the tokens that it gets
            run([op], floats)
            for ideal, real in zip(floats, rounded, strict=True):
                real[op.out] = ideal[op.out]
        elif not isinstance(op, Linear) or op not in groups:
            run([op], floats + rounded, spent)
        elif op is (group := groups[op])[0]:  # the first of a group runs all of it
            run(group, floats)
            device.free_unused()
            projections = _Fit(device, layer, group, recipes[group], floats, rounded).projections()
            device.free_unused()
            fitted += projections
            pairs = zip(group, projections, strict=True)
            run([replace(member, projection=new) for member, new in pairs], rounded)
        for live in floats + rounded:
            for value in spent:
                live.pop(value, None)
    _move(floats + rounded, to_numpy)
    return fitted


def _move(stream: Stream, to: Callable[[Array], Array]) -> None:
    for live in stream:
        live |= {value: to(x) for value, x in live.items()}


def _run(
    device: Device,
    keep: Callable[[Array], Array],
    ops: Sequence[Op],
    stream: Stream,
    spent: Collection[Value] = (),
) -> None:
    """Runs ops that have the same inputs. Each chunk drops the `spent` ones at once."""
    context = device.context(length_of(stream))
    for live in stream:
        inputs = {value: device.put(live[value]) for value in ops[0].inputs}
        for value in spent:
            del live[value]
        live |= {op.out: keep(evaluate(op, context_for(live, context), inputs)) for op in ops}


class _Fit:
    """Fits one group: a dense matrix from all tokens, and each expert from its own."""

    def __init__(
        self,
        device: Device,
        layer: Block,
        group: InputGroup,
        recipe: Recipe,
        floats: Stream,
        rounded: Stream,
    ) -> None:
        self._device, self._layer, self._group, self._recipe = device, layer, group, recipe
        gains = token_gains(layer, group, floats)
        self._chunks = list(zip(floats, rounded, gains, strict=True))
        self._columns = round_up(width_of(group), recipe.width)

    def projections(self) -> list[Projection]:
        first = self._group[0]
        if isinstance(first, ExpertMatmul):
            prior = self._prior() if first.shared_input else (0, 0)
            parts = [
                self._fit(rows_of(first, expert), self._routed(first, expert), *prior)
                for expert in range(first.experts.count)
            ]
            matrices = [stack_packed(each) for each in zip(*parts, strict=True)]
        else:
            matrices = self._fit(None, self._all_tokens(), 0, 0)
        return [
            replace(p, matrix=with_finite_scales(matrix, p), transform=self._recipe.transform)
            for p, matrix in zip(projections_of(self._group), matrices, strict=True)
        ]

    def _all_tokens(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Batches, each with its half of the text: inputs, gains, and each matmul's outputs."""
        for index, (ideal, real, gains) in enumerate(self._chunks):
            targets = [self._target(op, ideal, real) for op in self._group]
            yield 2 * index // len(self._chunks), [real[input_of(self._group)], gains, *targets]

    def _target(self, op: Linear, ideal: Live, real: Live) -> np.ndarray:
        residual = residual_of(self._layer, op)
        return ideal[op.out] + (ideal[residual] - real[residual]) if residual else ideal[op.out]

    def _routed(self, first: ExpertMatmul, expert: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """As `_all_tokens`, for one expert. A token counts by the weight that it gives it."""
        halves: list[list[list[np.ndarray]]] = [[], []]
        used = first.experts.used
        for index, (ideal, real, gains) in enumerate(self._chunks):
            choices, x = ideal[first.inputs[1]], real[first.inputs[0]]
            own = tokens, _ = np.nonzero(chosen_ids(choices) == expert)
            weights = choices[:, used:] / (np.abs(choices[:, used:]).mean() or 1)
            x = x[tokens] if first.shared_input else x.reshape(len(x), used, -1)[own]
            targets = [ideal[op.out].reshape(len(choices), used, -1)[own] for op in self._group]
            if len(x):
                batch = [x, gains[tokens] * weights[own][:, None], *targets]
                halves[2 * index // len(self._chunks)].append(batch)
        for half, batches in enumerate(halves):
            if batches:
                yield half, [np.concatenate(each) for each in zip(*batches, strict=True)]

    def _prior(self) -> tuple[Array, int]:
        """A Hessian as of a few tokens, and their number. It stands in for those not seen."""
        inputs = (self._prepared(real[input_of(self._group)], g) for _, real, g in self._chunks)
        tokens = int(_BORROWED * self._columns)
        share = tokens / sum(len(gains) for *_, gains in self._chunks)
        return sum(x.T @ x for x in inputs) * share, tokens

    def _prepared(self, x: np.ndarray, gains: np.ndarray) -> Array:
        recipe, put = self._recipe, self._device.put
        return recipe.transform.apply(put(x), self._columns, recipe.width) * put(gains)

    def _fit(
        self,
        rows: range | None,
        batches: Iterator[tuple[int, list[np.ndarray]]],
        prior: Array,
        tokens: int,
    ) -> list[PackedMatrix]:
        """These rows of each matrix, or all."""
        spans = [rows or range(op.projection.rows) for op in self._group]
        factor, targets = self._targets(spans, batches, prior, tokens)
        if rows is None:
            self._device.free_unused()
        each = zip(self._recipe.quantizers, spans, targets, strict=True)
        return [
            quantizer(span, weights, factor, drift) for quantizer, span, (weights, drift) in each
        ]

    def _targets(
        self,
        spans: Sequence[range],
        batches: Iterator[tuple[int, list[np.ndarray]]],
        prior: Array,
        tokens: int,
    ) -> tuple[Factor, list[tuple[Array, Array]]]:
        """The factor, and each matrix's weights and drift. Each half of the text has its sums."""
        recipe, put, columns = self._recipe, self._device.put, self._columns
        originals = [
            _rows(op.projection, span) for op, span in zip(self._group, spans, strict=True)
        ]
        origin = put(np.zeros(0, np.float32))
        hessians = arrays.zeros(origin, (2, columns, columns))
        overlaps = [arrays.zeros(origin, (2, p.rows, columns)) for p in originals]
        for half, (inputs, gains, *targets) in batches:
            x = self._prepared(inputs, gains)
            tokens += len(x)
            hessians[half] += x.T @ x
            x *= put(gains)
            for original, overlap, target in zip(originals, overlaps, targets, strict=True):
                own = put(target) if original.bias is None else put(target) - put(original.bias)
                overlap[half] += own.T @ x

        factor = Factor.of(hessians.sum(0) + prior, tokens, recipe.width)

        def weights_and_drift(original: Projection, overlap: Array) -> tuple[Array, Array]:
            weights = self._device.weights(original, width_of(self._group))
            weights = in_basis(weights, recipe.transform, recipe.width)
            halves = (factor.whiten(overlap[half] - weights @ hessians[half]) for half in range(2))
            return weights, _agreed(*halves)

        return factor, list(map(weights_and_drift, originals, overlaps))


def _rows(projection: Projection, rows: range) -> Projection:
    bias = None if projection.bias is None else projection.bias[rows.start : rows.stop]
    return replace(projection, matrix=projection.matrix.row_slice(rows.start, rows.stop), bias=bias)


def _agreed(first: Array, second: Array) -> Array:
    """The least-squares correction, shrunk to the share of it that both halves of the text show.

    The rest would fit this text alone. It is judged for each column, and then for each row.
    """
    total, tiny = first + second, 1e-30
    energy, shared = total * total, 4 * first * second
    by_row = 1 / (energy.sum(1) + tiny)  # every row has an equal say
    columns = (by_row @ shared / (by_row @ energy + tiny)).clip(0, 1)
    rows = (shared @ columns / (energy @ (columns * columns) + tiny)).clip(0, 2)
    return total * (rows[:, None] * columns).clip(max=1)
