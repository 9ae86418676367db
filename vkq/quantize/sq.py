"""Chooses the high weights of SQ-format, and rounds both parts with error feedback."""

import numpy as np

from vkq.quantize.gptq import ROWS_AT_ONCE, Factor, feed_back
from vkq.weights.sq import SqFormat, SqMatrix, pack_sq

# Steps of the low grid to try, in units of one that just reaches the low weights of a typical bank.
_TRIALS = np.geomspace(0.9, 1.6, 6, dtype=np.float32)[:, None]
_MIN_HALF, _MIN_FLOAT = np.float32(2.0**-24), np.float32(2.0**-60)  # the least scale of each type


def round_sq(
    weights: np.ndarray,
    factor: Factor,
    drift: np.ndarray,
    sq: SqFormat,
    width: int,
    scale_type: type = np.float16,
) -> SqMatrix:
    """The matrix Q whose Q L is nearest to `weights` L + `drift`."""
    lower, original = factor.lower, np.ascontiguousarray(weights.T[factor.order])
    residual = np.ascontiguousarray(drift.T)
    levels, is_high = np.empty(original.shape, np.int8), np.empty(original.shape, bool)
    scales: np.ndarray = np.empty((len(weights), len(original) // width), scale_type)
    ratios = np.empty(scales.shape, np.uint8)
    for start in reversed(range(0, len(original), width)):
        span = slice(start, start + width)
        columns = factor.order[span]
        block = columns[0] // width
        errors = np.empty_like(original[span])
        for top in range(0, len(weights), ROWS_AT_ONCE):
            rows = slice(top, top + ROWS_AT_ONCE)
            values, high, ratio, scale = _round_block(
                original[span, rows],
                residual[span, rows],
                lower[span, span],
                columns % width,
                sq,
                scale_type,
            )
            levels[columns, rows] = np.where(high, values, values / ratio)
            is_high[columns, rows], ratios[rows, block], scales[rows, block] = high, ratio, scale
            errors[:, rows] = original[span, rows] - values * scale
        residual[:start] += lower[span, :start].T @ errors
    return pack_sq(levels.T, is_high.T, ratios, scales, sq)


def _round_block(
    weights: np.ndarray,
    residual: np.ndarray,
    lower: np.ndarray,
    columns: np.ndarray,
    sq: SqFormat,
    scale_type: type,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Rounds one block. Returns its values [columns, rows] in steps of the high grid, the mask of
    the high ones, and each row's ratio and scale.
    """
    sizes, rows = lower.diagonal(), weights.shape[1]
    residual, sensitivity = residual / sizes[:, None], np.square(sizes / sizes.max())
    in_order = np.argsort(columns)  # banks are adjacent columns of the matrix, not of the factor
    banks = np.abs(weights + residual)[in_order].T.reshape(rows, -1, sq.bank)
    ratios, scales = _trial_grids(banks, sq, scale_type)
    high = _choose_high(banks, sensitivity[in_order].reshape(-1, sq.bank), ratios * scales, sq)
    high = high.reshape(scales.size, -1).T[columns]

    spacing = np.where(high, np.float32(1), ratios.ravel())
    tops = np.where(high, np.float32(sq.high_top), np.float32(sq.low_top))

    def snap(column: int, target: np.ndarray, out: np.ndarray) -> None:
        np.rint(target / spacing[column], out=out)
        np.maximum(np.minimum(out, tops[column], out=out), -tops[column], out=out)
        out *= spacing[column]

    scaled = ((each[:, None] / scales).reshape(len(each), -1) for each in (weights, residual))
    values, misses = feed_back(next(scaled), next(scaled), lower / sizes, snap)
    losses = (sensitivity @ np.square(misses)).reshape(scales.shape) * np.square(scales)
    best = losses.argmin(0) * rows + np.arange(rows)
    return values[:, best], high[:, best], ratios.ravel()[best], scales.ravel()[best]


def _trial_grids(
    banks: np.ndarray, sq: SqFormat, scale_type: type
) -> tuple[np.ndarray, np.ndarray]:
    """Ratios and scales [trials, rows], from magnitudes [rows, banks, bank]."""
    ranked, least = np.sort(banks, 2), _MIN_HALF if scale_type is np.float16 else _MIN_FLOAT
    largest_low = np.sqrt(np.square(ranked[..., -sq.kept - 1]).mean(1))
    steps = largest_low / np.float32(sq.low_top + 0.5) * _TRIALS
    finest = np.maximum(ranked[..., -1].max(1) / np.float32(sq.high_top + 0.5), least)
    ratios = np.floor(steps / finest).clip(1, sq.most_ratio)
    # Tiny scales have few digits, and would clip the high weights if they were rounded down.
    scales = np.maximum(steps / ratios, finest) + least / 2
    return ratios, scales.astype(scale_type).astype(np.float32)


def _choose_high(
    banks: np.ndarray, sensitivity: np.ndarray, steps: np.ndarray, sq: SqFormat
) -> np.ndarray:
    """A mask [trials, rows, ...] of each bank's weights that would do most harm on the low grid.

    Harm is the column's Hessian sensitivity times the squared error to expect, which grows with
    the weight's magnitude once it is past the end of the grid.
    """
    beyond = np.maximum(banks / steps[..., None, None] - np.float32(sq.low_top), 0)
    harm = (np.square(beyond) + np.float32(1 / 12)) * sensitivity
    # As integers, positive floats keep their order. The column in the lowest bits settles ties.
    keys = harm.view(np.int32) & -sq.bank | np.arange(sq.bank, dtype=np.int32)
    return keys >= np.sort(keys, -1)[..., -sq.kept, None]
