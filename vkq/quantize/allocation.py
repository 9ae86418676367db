"""Spends one budget on the blocks of all layers, where a bit lowers the model's error most.

A bit has one price everywhere. Each block takes the mode that makes its error plus the price of
its bits least, and the price is the lowest at which the model fits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vkq.quantize.error_estimate import PLANES, ErrorEstimate
from vkq.quantize.gptq import Layout
from vkq.weights.modes import BINARY, TERNARY, Mode, bipolar
from vkq.weights.packed import BLOCK_ROWS, WHOLE_ROW, block_width, ceil_div, round_up

# Mode ids by planes. A matrix has one center, so the 2-bit grid is bipolar2 and not quaternary.
_IDS = np.array([0, BINARY.id, *(bipolar(planes).id for planes in PLANES[1:])], np.uint8)
_SMOOTHING_BITS = 16
_PERMUTATION_BITS = 32
_MAP_BITS = 8
_HALVINGS = 32


@dataclass(frozen=True)
class _Allocation:
    group: int
    planes: list[np.ndarray]  # for each matrix: [tiles, blocks]
    bits: int
    error: float


def min_bits(rows: Sequence[int], inputs: int, permuted: bool = False) -> int:
    """The minimum size of matrices that read one input: binary, with a scale for each row."""
    padded = round_up(inputs, block_width(inputs))
    vectors = (_SMOOTHING_BITS + _PERMUTATION_BITS * permuted) * inputs
    return vectors + sum(round_up(n, BLOCK_ROWS) * padded + 16 * n for n in rows)


def allocate(estimates: Sequence[ErrorEstimate], bits: float) -> list[list[Layout]]:
    """A layout for each matrix. With their scales, maps and smoothing they take at most `bits`."""

    def with_any_group(price: float) -> list[_Allocation]:
        options = ([_choose(e, group, price) for group in e.errors] for e in estimates)
        return [min(each, key=lambda c: c.error + price * c.bits) for each in options]

    # A change of group is a big step, which can leave bits over. The modes then take those.
    groups = [choice.group for choice in _cheapest_fit(with_any_group, bits)]
    choices = _cheapest_fit(
        lambda price: [_choose(e, g, price) for e, g in zip(estimates, groups, strict=True)], bits
    )
    return [_layouts(e, choice) for e, choice in zip(estimates, choices, strict=True)]


def uniform_layouts(estimate: ErrorEstimate, mode: Mode) -> list[Layout]:
    """Layouts of one mode throughout, with a scale for each row of a block."""
    layouts = []
    for planes in estimate.exact:
        held = (planes == 1) if mode.levels == 2 else (planes > 0) & (mode is TERNARY)
        modes = np.full(planes.shape, mode.id, np.uint8)
        layouts.append(Layout(estimate.width, estimate.width, modes, held, estimate.scale_type))
    return layouts


def _cheapest_fit(choose: Callable[[float], list[_Allocation]], bits: float) -> list[_Allocation]:
    low, high = -40.0, 20.0  # powers of ten
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        fits = sum(choice.bits for choice in choose(10**middle)) <= bits
        low, high = (low, middle) if fits else (middle, high)
    return choose(10**high)


def _choose(estimate: ErrorEstimate, group: int, price: float) -> _Allocation:
    blocks = ceil_div(estimate.inputs, estimate.width)
    bits = sum(8 * vector.nbytes for vector in estimate.transform().counted_vectors)
    scale_bits = 8 * np.dtype(_scale_type(estimate, group)).itemsize
    chosen, error = [], 0.0
    for rows, errors, exact in zip(
        estimate.rows, estimate.errors[group], estimate.exact, strict=True
    ):
        plane_bits = BLOCK_ROWS * estimate.width * blocks // errors.shape[1]
        best = (errors + price * plane_bits * PLANES).argmin(2)
        error += float(np.take_along_axis(errors, best[..., None], 2).sum())
        planes = np.broadcast_to(PLANES[best], exact.shape)
        bits += int(planes.sum()) * BLOCK_ROWS * estimate.width
        bits += rows * errors.shape[1] * scale_bits
        if np.ptp(_modes(planes, exact, group)[0]):
            bits += _MAP_BITS * planes.size
        chosen.append(planes)
    return _Allocation(group, chosen, bits, error)


def _modes(planes: np.ndarray, exact: np.ndarray, group: int) -> tuple[np.ndarray, np.ndarray]:
    """The mode ids, and which blocks they hold exactly."""
    held = (planes == exact) & (group != WHOLE_ROW)
    return np.where(held & (planes == 2), np.uint8(TERNARY.id), _IDS[planes]), held


def _scale_type(estimate: ErrorEstimate, group: int) -> type:
    return np.float16 if group == WHOLE_ROW and not estimate.is_small else estimate.scale_type


def _layouts(estimate: ErrorEstimate, choice: _Allocation) -> list[Layout]:
    scale_type = _scale_type(estimate, choice.group)
    return [
        Layout(estimate.width, choice.group, *_modes(planes, exact, choice.group), scale_type)
        for planes, exact in zip(choice.planes, estimate.exact, strict=True)
    ]
