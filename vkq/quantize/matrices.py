"""Rounds one matrix in slices, so that no float copy of a whole one is ever made."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Literal

import numpy as np

from vkq.errors import ModelError
from vkq.quantize.basis import out_of_basis
from vkq.quantize.plan import Plan
from vkq.quantize.rounding import center_of, round_groups
from vkq.weights.modes import BINARY, TERNARY, Mode
from vkq.weights.pack import pack_codes
from vkq.weights.packed import (
    BLOCK_ROWS,
    WHOLE_ROW,
    PackedMatrix,
    block_width,
    ceil_div,
    round_up,
    stack_packed,
)
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform, rotate

# Smaller slices would fit a CPU's cache, but threads would queue for the interpreter.
_WEIGHTS_AT_ONCE = 1 << 20


def slices(projection: Projection) -> Iterator[np.ndarray]:
    """The weights as float32, in whole tiles of rows, as they multiply the plain input."""
    rows = round_up(max(1, _WEIGHTS_AT_ONCE // projection.columns), BLOCK_ROWS)
    for start in range(0, projection.rows, rows):
        weights = projection.matrix.row_slice(start, start + rows).to_float()
        yield out_of_basis(weights, projection.transform, projection.width)


def native_mode(projection: Projection, group: int = 32) -> Mode | None:
    """The mode, binary or ternary, that holds the weights exactly with a scale for each group."""
    mode = BINARY
    for weights in slices(projection):
        sizes = _padded(np.abs(weights), group, "edge").reshape(-1, group)
        lesser = sizes[sizes != sizes.max(1, keepdims=True)]
        if lesser.any():
            return None
        if lesser.size:
            mode = TERNARY
    return mode


def quantize_matrix(projection: Projection, plan: Plan, transform: InputTransform) -> PackedMatrix:
    """A matrix that gives nearly the same output, for an input that went through `transform`."""
    with np.errstate(over="ignore", invalid="ignore"):
        parts = (_quantize(part, plan, transform) for part in slices(projection))
        packed = _gather(parts, projection.rows)
    return with_finite_scales(packed, projection)


def with_finite_scales(packed: PackedMatrix, projection: Projection) -> PackedMatrix:
    """The projection's rounded matrix, which is refused if a scale has overflowed."""
    if packed.scales is not None and not np.isfinite(packed.scales).all():
        raise ModelError(
            f"tensor {projection.name} holds weights too large for 16-bit scales: "
            "get an undamaged checkpoint, or run it unquantized"
        )
    return packed


def _gather(parts: Iterator[PackedMatrix], rows: int) -> PackedMatrix:
    """Stacks slices of one mode as they come. Keeping them all first would hold a head twice."""
    first = next(parts)
    words = np.empty(first.words.size // len(first.modes) * ceil_div(rows, BLOCK_ROWS), np.uint32)
    emptied, start = [], 0
    for part in chain([first], parts):
        words[start : start + part.words.size] = part.words
        start += part.words.size
        emptied.append(replace(part, words=words[:0]))
    return replace(stack_packed(emptied), words=words)


def _quantize(weights: np.ndarray, plan: Plan, transform: InputTransform) -> PackedMatrix:
    rows, width = len(weights), block_width(weights.shape[1], plan.group)
    if transform.smoothing is not None:
        weights = weights / transform.smoothing
    if transform.rotate:
        weights = rotate(_padded(weights, width, "constant").reshape(rows, -1, width))
        weights = weights.reshape(rows, -1)
    columns = weights.shape[1]
    group = columns if plan.group == WHOLE_ROW else plan.group
    # Zeros in a last, partial group would shrink its scale.
    codes, scales = round_groups(_padded(weights, group, "edge").reshape(-1, group), plan.mode)
    packed = pack_codes(codes.reshape(rows, -1)[:, :columns], plan.mode, width)
    scales = scales.reshape(rows, -1)
    return replace(packed, group=plan.group, scales=scales, center=center_of(plan.mode))


def _padded(weights: np.ndarray, multiple: int, fill: Literal["constant", "edge"]) -> np.ndarray:
    missing = -weights.shape[1] % multiple
    return np.pad(weights, ((0, 0), (0, missing)), fill) if missing else weights
