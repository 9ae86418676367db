"""Rounds floats to a mode's codes, with the scale of each group found by search."""

import numpy as np

from vkq.weights.modes import Mode

# With few levels, clipping beats covering the largest value. These are the distances between
# levels, in units of the RMS, that minimize the squared error of a Gaussian.
_GAUSSIAN_SPACING = {3: 1.224, 4: 0.9957, 8: 0.5860, 16: 0.3352}
_TRIALS = np.linspace(0.8, 1.25, 12, dtype=np.float32)
_FINE_LEVELS = 64  # with more than this, the error is too small to be worth a search


def center_of(mode: Mode) -> float:
    """The offset to subtract from a mode's values to make them symmetric about zero."""
    return (mode.lowest + mode.highest) / 2


def round_groups(groups: np.ndarray, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    """Rounds float32 [groups, size] to uint8 codes of that shape and float16 scales [groups]."""
    x = groups.T.copy()  # NumPy reduces far faster along the first axis
    scales = (_best_spacing(x, mode.levels) / mode.step).astype(np.float16)
    steps = _nearest(x, scales.astype(np.float32) * mode.step, mode.levels, x)
    steps += (mode.levels - 1) / 2
    return steps.astype(np.uint8).T, scales


def _best_spacing(x: np.ndarray, levels: int) -> np.ndarray:
    if levels == 2:
        return 2 * np.abs(x).mean(0)
    covering = np.abs(x).max(0) / np.float32((levels - 1) / 2)
    if levels > _FINE_LEVELS:
        return covering
    guess = covering
    if levels in _GAUSSIAN_SPACING:
        guess = np.minimum(covering, _GAUSSIAN_SPACING[levels] * np.sqrt(np.square(x).mean(0)))

    # Each trial fixes the codes. Least squares then gives the best spacing for those codes, and
    # the part of the group's energy that they explain.
    best, max_explained = covering, np.zeros_like(covering)
    steps = np.empty_like(x)  # for every trial, since threads queue for fresh pages of memory
    for spacing in (covering, *(guess * trial for trial in _TRIALS)):
        _nearest(x, spacing, levels, steps)
        overlap = np.einsum("ij,ij->j", steps, x)
        fitted = overlap / np.maximum(np.einsum("ij,ij->j", steps, steps), np.float32(0.25))
        explained = fitted * overlap
        best, max_explained = (
            np.where(explained > max_explained, fitted, best),
            np.maximum(explained, max_explained),
        )
    return best


def _nearest(x: np.ndarray, spacing: np.ndarray, levels: int, out: np.ndarray) -> np.ndarray:
    """The nearest of `levels` points that lie symmetrically about zero, in units of `spacing`."""
    steps: np.ndarray = np.multiply(x, 1 / np.maximum(spacing, np.float32(1e-30)), out=out)
    if levels % 2:
        np.rint(steps, out=steps)
    else:
        np.floor(steps, out=steps)
        steps += 0.5
    top = (levels - 1) / 2
    return np.clip(steps, -top, top, out=steps)
