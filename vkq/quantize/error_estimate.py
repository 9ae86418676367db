"""Estimates what each block would add to the model's error, in each number of bit-planes.

That is its rounding error, times what error feedback leaves of it, times the weight of its rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vkq.arrays import Array, library, like, to_numpy
from vkq.quantize.basis import in_basis
from vkq.quantize.gptq import Factor, round_group
from vkq.quantize.outliers import Outliers, gather_outliers
from vkq.quantize.small_weights import SMALL
from vkq.weights.modes import bipolar
from vkq.weights.packed import BLOCK_ROWS, WHOLE_ROW, block_width, round_up
from vkq.weights.transform import InputTransform

PLANES = np.arange(1, 9)

_SAMPLE_ROWS = 16
_SMOOTHING_LIMIT = 16
_MIN_EXACT_COLUMNS = 16  # a few weights can have one magnitude by chance
_SMALL_SHARE = 0.01


@dataclass(frozen=True)
class ErrorEstimate:
    """The errors of the matrices that read one input. They share a transform and a group size."""

    inputs: int
    rows: list[int]
    smoothing: np.ndarray | None  # float16; with none there is no rotation either
    errors: dict[int, list[np.ndarray]]  # by group size and matrix: [tiles, blocks, PLANES]
    exact: list[np.ndarray]  # [tiles, blocks]: 1 for a binary block, 2 for a ternary one, else 0
    scale_type: type
    permutation: np.ndarray | None = None  # int32; it gathers the outlier channels
    is_small: bool = False  # no grouping of the weights can do with f16 scales

    @property
    def width(self) -> int:
        return block_width(self.inputs)

    def transform(self, act_bits: int = 8, outliers: Outliers | None = None) -> InputTransform:
        return InputTransform(
            act_bits,
            rotate=self.smoothing is not None,
            smoothing=self.smoothing,
            permutation=self.permutation,
            counted=True,
            wide_blocks=outliers.wide_blocks(self.inputs, self.width) if outliers else 0,
            wide_in_block=outliers.wide_in_block(self.width) if outliers else 0,
        )


def estimate_error(
    weights: Sequence[Array],
    importances: Sequence[np.ndarray],
    hessian: Array,
    tokens: int,
    act_bits: int,
    outliers: Outliers | None = None,
) -> ErrorEstimate:
    """Estimates the error of the matrices that read one input.

    `importances` is the model's error for a unit of squared error in each output.
    """
    inputs, width = len(hessian), block_width(len(hessian))
    exact, fits_half = zip(*(_exact_blocks(matrix, width) for matrix in weights), strict=True)
    wide_blocks = outliers.wide_blocks(inputs, width) if outliers else 0
    if wide_blocks:  # gathering the outliers breaks up the blocks
        exact, fits_half = tuple(np.zeros_like(blocks) for blocks in exact), (True,)
    smoothing = permutation = None
    if not any(blocks.any() for blocks in exact):  # a rotation would spoil them
        pairs, energy = zip(weights, importances, strict=True), to_numpy(hessian.diagonal())
        columns = np.sum([_column_energies(matrix, each) for matrix, each in pairs], 0)
        smoothing = _smoothing(columns, energy, act_bits)
        if wide_blocks:
            permutation = gather_outliers(columns * energy, wide_blocks, width)
        hessian = hessian * like(hessian, smoothing) * like(hessian, smoothing[:, None])
    rotation = InputTransform(rotate=smoothing is not None, permutation=permutation)
    factor = Factor.of(
        in_basis(in_basis(hessian, rotation, width).T, rotation, width), tokens, width
    )
    left = np.empty(len(factor.order), np.float32)
    left[factor.order] = np.square(to_numpy(factor.lower.diagonal())) / tokens

    transform = replace(rotation, smoothing=smoothing)
    moved = [in_basis(matrix, transform, width) for matrix in weights]
    energies = [to_numpy((m * m).reshape(len(m), -1, width).mean(2)) for m in moved]
    harms = [e.sum(1, np.float64) * each for e, each in zip(energies, importances, strict=True)]
    errors: dict[int, list[np.ndarray]] = {WHOLE_ROW: [], width: []}
    sample = _sample_rows(moved, np.concatenate(harms))
    shares = {group: _error_shares(sample, left, group) for group in errors}
    for energy, importance, planes in zip(energies, importances, exact, strict=True):
        harm = _by_tile(np.add, energy * importance[:, None]) * left.reshape(-1, width).sum(1)
        inexact = (planes[..., None] == 0) | (planes[..., None] > PLANES)
        errors[WHOLE_ROW].append(harm.sum(1)[:, None, None] * shares[WHOLE_ROW])
        errors[width].append(harm[..., None] * shares[width] * inexact)
    is_small = any(map(_is_small, moved, harms))
    scale_type = np.float16 if all(fits_half) and not is_small else np.float32
    rows = [len(matrix) for matrix in weights]
    return ErrorEstimate(
        inputs, rows, smoothing, errors, list(exact), scale_type, permutation, is_small
    )


def _column_energies(weights: Array, importance: np.ndarray) -> np.ndarray:
    largest = float(importance.max()) or 1  # taken out, so that the products do not underflow
    sums = like(weights, importance / largest) @ (weights * weights)
    return to_numpy(sums).astype(np.float64) * largest


def _is_small(weights: Array, harm: np.ndarray) -> bool:
    """Whether rows that matter are too small for f16 scales."""
    small = to_numpy(library(weights).amax(abs(weights), 1)) < SMALL / 2
    return bool(harm[small].sum() > _SMALL_SHARE * harm.sum())


def _smoothing(columns: np.ndarray, energy: np.ndarray, bits: int) -> np.ndarray:
    """The smoothing vector. GPTQ is best served by even columns, and narrow activations by an
    even split between columns and inputs.
    """
    share = 0.3 if bits >= 8 else 0.5
    ratios = _relative_sizes(columns) ** (1 - share) / _relative_sizes(energy) ** share
    ratios /= np.median(ratios)
    return ratios.clip(1 / _SMOOTHING_LIMIT, _SMOOTHING_LIMIT).astype(np.float16)


def _relative_sizes(energy: np.ndarray) -> np.ndarray:
    """Each column's size over the median, with a floor for those that this text left idle."""
    return np.sqrt(energy / (np.median(energy) or energy.mean() or 1) + 0.02)


def _sample_rows(weights: Sequence[Array], harm: np.ndarray) -> np.ndarray:
    """A few of the rows that matter, at unit length."""
    whole, sums = library(weights[0]).concatenate(weights), np.cumsum(harm)
    rows = np.searchsorted(sums, (np.arange(_SAMPLE_ROWS) + 0.5) / _SAMPLE_ROWS * sums[-1])
    sample = to_numpy(whole[like(whole, rows)])
    return sample / np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), np.float32(1e-30))


def _error_shares(sample: np.ndarray, left: np.ndarray, group: int) -> np.ndarray:
    """The share of the sample's energy that rounding loses."""
    groups = np.tile(sample.reshape(-1, group or len(left)).T, len(PLANES))
    ids = np.repeat(
        [bipolar(planes).id for planes in PLANES.tolist()], groups.shape[1] // len(PLANES)
    )
    steps, scales = round_group(groups, np.zeros_like(groups), None, ids, np.float32)
    lost = np.square(groups - 2 * scales * steps).T.reshape(len(PLANES), -1, len(left)).sum(1)
    shares = (lost @ left / (np.square(sample).sum(0) @ left or 1)).clip(0, 0.9)
    # What is fed back must be rounded in its turn, and loses the same share again.
    return (shares / (1 - shares)).astype(np.float32)


def has_exact_blocks(matrix: Array) -> bool:
    return bool(_exact_blocks(matrix, block_width(matrix.shape[1]))[0].any())


def _exact_blocks(matrix: Array, width: int) -> tuple[np.ndarray, bool]:
    """`ErrorEstimate.exact` for one matrix, and whether float16 holds those blocks' scales."""
    starts = np.arange(0, matrix.shape[1], width)

    def survey(rows: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each group's largest size, whether it has a lesser one, and one that is not zero."""
        sizes = np.abs(to_numpy(rows))
        largest = np.maximum.reduceat(sizes, starts, 1)
        lesser = sizes != largest.repeat(width, 1)[:, : sizes.shape[1]]
        some, nonzero = (
            np.logical_or.reduceat(m, starts, 1) for m in (lesser, lesser & (sizes > 0))
        )
        return largest, some, nonzero

    if (inexact := survey(matrix[::BLOCK_ROWS])[2]).all():  # one row can rule out its block
        return np.zeros(inexact.shape, np.uint8), True
    scales, *found = survey(matrix)
    ternary, inexact = (_by_tile(np.logical_or, by_row) for by_row in found)
    planes = np.where(inexact, 0, 1 + ternary).astype(np.uint8)
    telling = (_by_tile(np.maximum, scales) > 0) & (matrix.shape[1] - starts >= _MIN_EXACT_COLUMNS)
    if not planes[telling].any():
        return np.zeros_like(planes), True
    with np.errstate(over="ignore"):
        changed = _by_tile(np.logical_or, scales.astype(np.float16) != scales)
    return planes, not (changed & ~inexact).any()


def _by_tile(operation: np.ufunc, by_row: np.ndarray) -> np.ndarray:
    return operation.reduceat(by_row, np.arange(0, round_up(len(by_row), BLOCK_ROWS), BLOCK_ROWS))
