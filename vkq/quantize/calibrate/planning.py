"""Turns the user's budget or mode into a recipe for each input of the model's projections."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vkq.arrays import Array, to_numpy
from vkq.errors import InputError
from vkq.graph.graph import Graph, InputGroup
from vkq.quantize import cache, describe
from vkq.quantize.allocation import allocate, min_bits, uniform_layouts
from vkq.quantize.calibrate.blocks import projections_of, width_of
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.fitting import Quantizer, Recipe
from vkq.quantize.calibrate.sorting import sort_statistics, sortable, with_sorted_units
from vkq.quantize.calibrate.statistics import collect_statistics
from vkq.quantize.error_estimate import ErrorEstimate, estimate_error
from vkq.quantize.gptq import Factor, Layout, round_matrix
from vkq.quantize.options import QuantizeOptions
from vkq.quantize.outliers import Outliers
from vkq.quantize.sq import round_sq
from vkq.weights.modes import BINARY, TERNARY, mode_named
from vkq.weights.pack import pack_codes
from vkq.weights.packed import BLOCK_ROWS, WHOLE_ROW, PackedMatrix, block_width, round_up
from vkq.weights.projection import LowBitMatrix, Projection, converted, has_mode, stored_bytes
from vkq.weights.sq import SqFormat, SqMatrix
from vkq.weights.transform import InputTransform

# Each wanted group's estimate, and the new order of the rows of those that are sorted.
_Measured = tuple[list[ErrorEstimate], dict[InputGroup, np.ndarray]]

_log = logging.getLogger(__name__)


class Planner:
    """Chooses what to quantize, and how.

    A budget that is too small is refused at once. Low-bit matrices that fit are left alone.
    A `thorough` plan is for high effort: it sorts MLPs' hidden units, and tries more scales.
    """

    def __init__(
        self,
        graph: Graph,
        options: QuantizeOptions,
        sq: SqFormat | None = None,
        outliers: Outliers | None = None,
        thorough: bool = False,
    ) -> None:
        self._thorough = thorough
        self.options, self._sq, self._outliers = options, sq, outliers
        self.graph = graph = graph if options.bits is None else graph.map_projections(_narrowed)
        every = [group for layer in graph.layers for group in layer.input_groups]
        all_fit = self._meets(every) and describe(graph)[0] <= (options.bits or math.inf)
        self.wanted = [group for group in every if not (all_fit or self._meets([group]))]
        # With one mode throughout, blocks that are alike do best.
        sorts = thorough and options.bits is not None
        self._sortable = sortable(graph, self.wanted) if sorts else []
        if options.bits is not None:
            changed = {p for group in self.wanted for p in projections_of(group)}
            kept = 8 * stored_bytes(p for p, _ in graph.block_projections() if p not in changed)
            weights = sum(p.rows * inputs for p, inputs in graph.block_projections())
            self._budget = options.bits * weights - kept
            permuted = outliers is not None and not outliers.dynamic
            needed = sum(min_bits(_rows(g), width_of(g), permuted) for g in self.wanted)
            if needed > self._budget and self.wanted:
                smallest = math.ceil((needed + kept) / weights * 1000) / 1000
                raise InputError(
                    f"a budget of {options.bits:g} bits is too small: with its scales and "
                    f"padding this model needs at least {smallest:g} bits per weight"
                )
        if any(isinstance(p.matrix, LowBitMatrix) for g in self.wanted for p in projections_of(g)):
            _log.warning(
                "this model is already quantized, to %.2f bits, and rounding it again adds error: "
                "run it as stored, or quantize its float original",
                describe(graph)[0],
            )

    @property
    def settings(self) -> object:
        return self.options, self._sq, self._outliers

    @property
    def estimate_settings(self) -> object:
        """Those that change the error estimates, as the permutation of static masks does."""
        static = None if not self._outliers or self._outliers.dynamic else self._outliers
        names = [group[0].projection.name for group in self.wanted]
        return self.options.act_bits, names, static, len(self._sortable)

    def recipes(
        self,
        device: Device,
        chunks: np.ndarray,
        seed: int,
        path: Path,
        report: Callable[[int, int], None],
    ) -> tuple[Graph, dict[InputGroup, Recipe]]:
        """The float model to fit, whose hidden units may be sorted, and its groups' recipes.

        Error estimates serve any budget, so `path` caches them.
        """
        if not self.wanted:
            return self.graph, {}
        act_bits, outliers = self.options.act_bits or 8, self._outliers
        if (measured := _load(path, self.wanted)) is None:
            measured = self._measure(device, chunks, seed, report)
            _save(path, self.wanted, *measured)
        estimates, orders = measured
        graph, recipes = with_sorted_units(self.graph, orders), {}
        by_inputs = {g[0].inputs: g for layer in graph.layers for g in layer.input_groups}
        for group, each, quantizers in zip(
            self.wanted, estimates, self._quantizers(estimates), strict=True
        ):
            transform = each.transform(act_bits, outliers)
            if self._sq:
                transform = _for_sq(transform, each.inputs)
            recipes[by_inputs[group[0].inputs]] = Recipe(transform, each.width, quantizers)
        return graph, recipes

    def _measure(
        self, device: Device, chunks: np.ndarray, seed: int, report: Callable[[int, int], None]
    ) -> _Measured:
        act_bits, found, orders = self.options.act_bits or 8, {}, {}
        statistics = collect_statistics(device, self.graph, chunks, self.wanted, seed, report)
        for seen, order in sort_statistics(device, statistics, self._sortable):
            found[seen.group] = estimate_error(
                seen.weights, seen.importances, seen.hessian, seen.tokens, act_bits, self._outliers
            )
            if order is not None:
                orders[seen.group] = order
        return [found[group] for group in self.wanted], orders

    def _quantizers(self, estimates: Sequence[ErrorEstimate]) -> Iterator[list[Quantizer]]:
        if self._sq:
            for each in estimates:
                scale_type = np.float32 if each.is_small else np.float16
                rounding = partial(_round_sq, sq=self._sq, width=each.width, scale_type=scale_type)
                yield [rounding] * len(each.rows)
            return
        if self.options.mode is None:
            layouts = allocate(estimates, self._budget)
        else:
            layouts = [uniform_layouts(e, mode_named(self.options.mode)) for e in estimates]
        for each, chosen in zip(estimates, layouts, strict=True):
            columns = round_up(each.inputs, each.width) if each.transform().rotate else each.inputs
            searched = (replace(one, thorough=self._thorough) for one in chosen)
            yield [partial(_round_rows, layout=one, columns=columns) for one in searched]

    def _meets(self, some: Sequence[InputGroup]) -> bool:
        matrices = [p.matrix for group in some for p in projections_of(group)]
        if self._outliers or not all(isinstance(matrix, LowBitMatrix) for matrix in matrices):
            return False
        if self._sq:
            return all(isinstance(m, SqMatrix) and m.sq == self._sq for m in matrices)
        if self.options.bits is not None:
            return _stored_bits(some) <= self.options.bits * _weights(some)
        return all(has_mode(matrix, mode_named(str(self.options.mode))) for matrix in matrices)


def _round_rows(
    rows: range, weights: Array, factor: Factor, drift: Array, layout: Layout, **settings: Any
) -> PackedMatrix:
    return round_matrix(weights, factor, drift, layout.for_rows(rows), **settings)


def _round_sq(
    rows: range, weights: Array, factor: Factor, drift: Array, **settings: Any
) -> SqMatrix:
    """SQ-format is rounded on the host."""
    factor = replace(factor, lower=to_numpy(factor.lower))
    return round_sq(to_numpy(weights), factor, to_numpy(drift), **settings)


def _for_sq(transform: InputTransform, inputs: int) -> InputTransform:
    """The transform for SQ weights. They gain from outliers, so only narrow activations rotate."""
    smoothing = transform.smoothing
    if smoothing is None:  # its length is what tells a matrix's columns from its padding
        smoothing = np.ones(inputs, np.float16)
    return replace(transform, rotate=transform.is_narrow, smoothing=smoothing)


def _rows(group: InputGroup) -> list[int]:
    return [projection.rows for projection in projections_of(group)]


def _weights(some: Sequence[InputGroup]) -> int:
    return sum(sum(_rows(group)) * width_of(group) for group in some)


def _stored_bits(some: Sequence[InputGroup]) -> int:
    return 8 * stored_bytes(p for group in some for p in projections_of(group))


def _narrowed(projection: Projection) -> Projection:
    """Makes binary those blocks of a ternary matrix that hold no zero."""
    if not isinstance(projection.matrix, LowBitMatrix) or projection.matrix.modes_used != (
        TERNARY,
    ):
        return projection
    matrix = converted(projection.matrix)
    assert isinstance(matrix, PackedMatrix)
    values, (rows, columns) = matrix.values(), matrix.shape
    zeros = np.logical_or.reduceat(values == 0, np.arange(0, columns, matrix.width), 1)
    zeros = np.logical_or.reduceat(zeros, np.arange(0, rows, BLOCK_ROWS))
    if zeros.all():
        return projection
    binary = (~zeros).repeat(BLOCK_ROWS, 0).repeat(matrix.width, 1)[:rows, :columns]
    modes = np.where(zeros, TERNARY.id, BINARY.id).astype(np.uint8)
    words = pack_codes(((values + 1) >> binary).astype(np.uint8), modes, matrix.width).words
    return replace(projection, matrix=replace(matrix, modes=modes, words=words))


def _save(
    path: Path,
    wanted: Sequence[InputGroup],
    estimates: Sequence[ErrorEstimate],
    orders: Mapping[InputGroup, np.ndarray],
) -> None:
    arrays = {f"{at}.order": orders[group] for at, group in enumerate(wanted) if group in orders}
    for at, each in enumerate(estimates):
        for name, vector in ("smoothing", each.smoothing), ("permutation", each.permutation):
            if vector is not None:
                arrays[f"{at}.{name}"] = vector
        for kind, parts in (
            {"exact": each.exact} | {str(g): e for g, e in each.errors.items()}
        ).items():
            arrays |= {f"{at}.{kind}.{index}": part for index, part in enumerate(parts)}
    scale_types = [(np.dtype(each.scale_type).name, each.is_small) for each in estimates]
    cache.try_to_write(path, scale_types, arrays, "the model's sensitivities")


def _load(path: Path, wanted: Sequence[InputGroup]) -> _Measured | None:
    if (found := cache.read(path)) is None:
        return None
    scale_types, arrays = found

    def parts(at: int, kind: object) -> list[np.ndarray]:
        return [arrays[f"{at}.{kind}.{index}"] for index in range(len(wanted[at]))]

    estimates = []
    for at, (group, (name, is_small)) in enumerate(zip(wanted, scale_types, strict=True)):
        inputs, smoothing = width_of(group), arrays.get(f"{at}.smoothing")
        errors = {size: parts(at, size) for size in (WHOLE_ROW, block_width(inputs))}
        exact, scale_type = parts(at, "exact"), np.dtype(name).type
        rows, order = _rows(group), arrays.get(f"{at}.permutation")
        estimates.append(
            ErrorEstimate(inputs, rows, smoothing, errors, exact, scale_type, order, is_small)
        )
    orders = {g: arrays[key] for at, g in enumerate(wanted) if (key := f"{at}.order") in arrays}
    return estimates, orders
