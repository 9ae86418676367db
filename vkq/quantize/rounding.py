"""Rounds floats to a mode's codes, with the scale of each group found by search."""

from functools import cache

import numpy as np

from vkq.weights.modes import Mode

_FINE_LEVELS = 64  # with more than this, the error is too small to be worth a search
_TRIALS = 16
# The trials put a group's largest magnitude from this share of the top level to so many steps
# beyond it. With few levels, clipping beats covering the largest value.
_LEAST_REACH, _MOST_CLIPPED = 0.88, 2.5
_BINS = 1024  # of a magnitude, as a share of its group's largest
_LOOK_UPS_AT_ONCE = 1 << 17
_TINY = np.float32(1e-30)


def center_of(mode: Mode) -> float:
    """The offset to subtract from a mode's values to make them symmetric about zero."""
    return (mode.lowest + mode.highest) / 2


def round_groups(groups: np.ndarray, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    """Rounds float32 [groups, size] to uint8 codes of that shape and float16 scales [groups]."""
    scratch = np.empty_like(groups)  # for every pass, since threads queue for fresh pages of memory
    scales = (_best_spacing(groups, mode.levels, scratch) / mode.step).astype(np.float16)
    codes = _nearest(groups, scales.astype(np.float32) * mode.step, mode.levels, scratch)
    return codes.astype(np.uint8), scales


def _best_spacing(groups: np.ndarray, levels: int, scratch: np.ndarray) -> np.ndarray:
    """Each group's distance between levels."""
    sizes, top = np.abs(groups, out=scratch), (levels - 1) / 2
    if levels == 2:
        return 2 * sizes.mean(1)
    starts = np.arange(0, sizes.size, sizes.shape[1])
    # NumPy finds the maxima of short rows fastest this way. Magnitudes sort as their bits do.
    largest = np.maximum.reduceat(sizes.ravel().view(np.int32), starts).view(np.float32)
    if levels > _FINE_LEVELS:
        return largest / np.float32(top)
    # The best trial fixes the codes. Least squares then gives the best spacing for those codes.
    steps = _nearest(groups, _best_trial(sizes, largest, levels), levels, scratch)
    steps -= top
    overlap, energy = (np.einsum("ij,ij->i", steps, other) for other in (groups, steps))
    return np.asarray(overlap / np.maximum(energy, np.float32(0.25)))


def _best_trial(sizes: np.ndarray, largest: np.ndarray, levels: int) -> np.ndarray:
    """The spacing with the least error for each row of magnitudes, which it overwrites.

    One look-up gives a weight's error in all trials. With a pass over the weights for each, many
    threads would wait for memory and for the interpreter.
    """
    spacings, errors = _error_table(levels, sizes.shape[1])
    sizes *= (_BINS / np.maximum(largest, _TINY))[:, None]
    bins, at_once = sizes.astype(np.uint16), max(_LOOK_UPS_AT_ONCE // sizes.shape[1], 1)
    sums = [
        errors.take(bins[start : start + at_once].T, 0, mode="clip").sum(0, errors.dtype)
        for start in range(0, len(bins), at_once)
    ]
    return np.asarray(largest * spacings[np.concatenate(sums).argmin(1)])


@cache
def _error_table(levels: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The trial spacings for a largest magnitude of 1, and the squared errors [bins, trials].

    The errors are integers, in a unit with which a group's sum cannot overflow.
    """
    top, sizes = (levels - 1) / 2, (np.arange(_BINS)[:, None] + 0.5) / _BINS
    spacings = 1 / np.geomspace(top * _LEAST_REACH, top + _MOST_CLIPPED, _TRIALS)
    steps = np.minimum(np.floor(sizes / spacings + levels / 2) - top, top)
    errors = np.square(steps * spacings - sizes)
    errors *= (np.iinfo(np.uint16).max // size) / errors.max()
    return spacings.astype(np.float32), errors.round().astype(np.uint16)


def _nearest(groups: np.ndarray, spacing: np.ndarray, levels: int, out: np.ndarray) -> np.ndarray:
    """The codes, as floats, of the nearest of `levels` points that lie symmetrically about zero."""
    np.multiply(groups, 1 / np.maximum(spacing, _TINY)[:, None], out=out)
    out += levels / 2
    return np.floor(out.clip(0, levels - 1, out=out), out=out)
