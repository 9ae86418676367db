"""Rounding with error feedback (GPTQ): columns not yet rounded make up for those that are.

For inputs with the Hessian H = L L', weights that are off by E put |E L|^2 into the output. L is
lower triangular, so going from its last column to its first, each column settles one term of that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library, like, to_numpy
from vkq.quantize.rounding import center_of
from vkq.weights.modes import MODES
from vkq.weights.pack import pack_codes
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix, ceil_div

# The distance between levels, in units of the RMS, that minimizes the squared error of a Gaussian.
_GAUSSIAN_SPACING = {
    2: 1.596, 3: 1.224, 4: 0.9957, 8: 0.586, 16: 0.3352, 32: 0.1881, 64: 0.1041, 128: 0.0569,
    256: 0.0308,
}  # fmt: skip
_SPACINGS = np.array([_GAUSSIAN_SPACING[mode.levels] for mode in MODES], np.float32)
# By mode: the levels on each side of the middle, and the integers from one level to the next.
TOPS = np.array([(mode.levels - 1) / 2 for mode in MODES], np.float32)
STEPS = np.array([mode.step for mode in MODES], np.float32)
_GROUP_TRIALS = np.geomspace(0.86, 1.3, 10, dtype=np.float32)
_THOROUGH_TRIALS = np.geomspace(0.8, 1.33, 24, dtype=np.float32)
_ROW_TRIALS = np.geomspace(0.92, 1.3, 6, dtype=np.float32)
_MAX_GROUP = 128
_FINE_TOP = 15  # with this many levels a side, a scale that clips nothing is the better guess
_RUN = 16  # columns that are rounded between two matmuls
_TURNS = 12  # in which the rows are rounded, if they make up for one another
_FISHER_DAMPING = 0.1  # with less, rows that this text left idle take errors that others will feel
ROWS_AT_ONCE = 512  # on a CPU, for its cache
_GPU_ELEMENTS = 1 << 27  # of all trials at once: there a column costs its launches, not its rows

Snap = Callable[[int, Array, Array], None]  # (column, targets, out): rounds to the grid


@dataclass(frozen=True)
class Factor:
    """The Cholesky factor of a damped Hessian, with the strongest inputs last."""

    order: np.ndarray  # its column c is the matrix's column order[c]; blocks stay whole
    lower: Array

    @classmethod
    def of(cls, hessian: Array, tokens: int, width: int) -> "Factor":
        """Factors a Hessian. The fewer tokens there are for each input, the more it is damped."""
        sizes = to_numpy(hessian.diagonal())
        by_block = sizes.reshape(-1, width).mean(1).repeat(width)
        order = np.lexsort((sizes, np.arange(len(sizes)) // width, by_block))
        damped = arrays.take(arrays.take(hessian, order, 0), order, 1)
        damping = (0.01 + 0.1 * len(sizes) / max(tokens, 1)) * (float(sizes.mean()) or 1)
        damped.reshape(-1)[:: len(sizes) + 1] += damping
        return cls(order, library(hessian).linalg.cholesky(damped))

    def whiten(self, rows: Array) -> Array:
        """Solves z L' = rows, for rows in the matrix's column order."""
        out = arrays.take(rows, self.order, 1)
        for start in range(0, len(self.lower), 64):
            span = slice(start, start + 64)
            out[:, span] -= out[:, :start] @ self.lower[span, :start].T
            out[:, span] = out[:, span] @ library(rows).linalg.inv(self.lower[span, span]).T
        return out


@dataclass(frozen=True)
class Layout:
    """How one matrix is to be stored."""

    width: int
    group: int  # the width, or WHOLE_ROW: then the blocks of a tile have one mode
    modes: np.ndarray  # uint8 [tiles, blocks]
    exact: np.ndarray  # bool [tiles, blocks]: the mode holds this block as it is
    scale_type: type = np.float16
    thorough: bool = False  # whether more scales are tried for each group

    def for_rows(self, rows: range) -> "Layout":
        tiles = slice(rows.start // BLOCK_ROWS, ceil_div(rows.stop, BLOCK_ROWS))
        return replace(self, modes=self.modes[tiles], exact=self.exact[tiles])


def round_matrix(
    weights: Array,
    factor: Factor,
    drift: Array,
    layout: Layout,
    columns: int,
    fisher: Array | None = None,
) -> PackedMatrix:
    """The matrix Q whose Q L is nearest to `weights` L + `drift`, cut to `columns`.

    Given the Fisher information of the outputs, rows make up for one another too.
    """
    if fisher is None:
        codes, scales = _round_rows(weights, factor, drift, layout, np.arange(len(weights)))
    else:
        codes, scales = _round_in_turns(weights, factor, drift, layout, fisher)
    packed = pack_codes(codes[:, :columns], layout.modes, layout.width)
    center = center_of(packed.modes_used[0])  # zero, unless the matrix is all quaternary
    return replace(packed, group=layout.group, scales=scales, center=center)


def _round_in_turns(
    weights: Array, factor: Factor, drift: Array, layout: Layout, fisher: Array
) -> tuple[np.ndarray, np.ndarray]:
    """Rounds the rows that matter most, and moves the targets of the rest to cancel their error."""
    sizes = to_numpy(fisher.diagonal())
    order = np.argsort(-sizes, kind="stable")
    fisher = arrays.take(arrays.take(fisher, order, 0), order, 1)
    damping = _FISHER_DAMPING * (sizes[order] + (sizes.mean() or 1))
    fisher.reshape(-1)[:: len(order) + 1] += like(fisher, damping)
    drift, parts = arrays.take(drift, order, 0), []
    at_once = ceil_div(len(order), _TURNS)
    for start in range(0, len(order), at_once):
        own, rest = slice(start, start + at_once), slice(start + at_once, None)
        errors = arrays.take(weights, order[own], 0)
        codes, scales = _round_rows(errors, factor, drift[own], layout, order[own])
        parts.append((codes, scales))
        if start + at_once < len(order):
            errors -= _values(codes, scales, layout.modes[order[own] // BLOCK_ROWS], errors)
            misses = arrays.take(errors, factor.order, 1) @ factor.lower + drift[own]
            drift[rest] += (
                library(fisher).linalg.solve(fisher[rest, rest], fisher[rest, own]) @ misses
            )
    codes, scales = (np.concatenate(each)[np.argsort(order)] for each in zip(*parts, strict=True))
    return codes, scales


def _values(codes: np.ndarray, scales: np.ndarray, ids: np.ndarray, beside: Array) -> Array:
    """The weights that the codes stand for. `ids` has the mode of each row in each block."""
    tops, spacings = (like(beside, x[..., None]) for x in (TOPS[ids], scales * STEPS[ids]))
    return ((like(beside, codes).reshape(*ids.shape, -1) - tops) * spacings).reshape(codes.shape)


def _round_rows(
    weights: Array, factor: Factor, drift: Array, layout: Layout, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales for weights that are these rows of the layout."""
    size = layout.group or weights.shape[1]
    lower, original = factor.lower, arrays.take(weights.T, factor.order, 0)
    residual = arrays.contiguous(drift.T)
    codes = arrays.cast(arrays.zeros(weights, original.shape), np.uint8)
    scales: np.ndarray = np.empty((len(rows), len(original) // size), layout.scale_type)
    for start in reversed(range(0, len(original), size)):
        span, first = slice(start, start + size), factor.order[start]
        ids, exact = (
            by_block[rows // BLOCK_ROWS, first // layout.width]
            for by_block in (layout.modes, layout.exact)
        )
        steps, scale = round_group(
            original[span],
            residual[span],
            lower[span, span],
            ids,
            layout.scale_type,
            layout.thorough,
        )
        if exact.any():
            held, tops = to_numpy(original[span])[:, exact], TOPS[ids[exact]]
            scale[exact] = np.abs(held).max(0)
            signs = np.where(held == 0, tops % 1, np.sign(held)).clip(-tops, tops)
            steps[:, like(steps, exact)] = like(steps, signs)
        own = like(steps, factor.order[span])
        codes[own] = arrays.cast(steps + like(steps, TOPS[ids]), np.uint8)
        scales[:, first // size] = scale
        errors = original[span] - steps * like(steps, (scale * STEPS[ids]))
        residual[:start] += lower[span, :start].T @ errors
    return to_numpy(arrays.contiguous(codes.T)), scales


def round_group(
    weights: Array,
    residual: Array,
    lower: Array | None,
    ids: np.ndarray,
    scale_type: type,
    thorough: bool = False,
) -> tuple[Array, np.ndarray]:
    """Rounds a group to steps [columns, rows] from the middle of each row's mode, and row scales.

    Feedback changes the codes, so each trial scale is judged by running the feedback with it.
    Without `lower` there is none.
    """
    xp = library(weights)
    sizes = xp.ones_like(weights[:, 0]) if lower is None else lower.diagonal()
    feed, residual = [] if lower is None else [lower / sizes], residual / sizes[:, None]
    for_groups = _THOROUGH_TRIALS if thorough else _GROUP_TRIALS
    trials = (for_groups if len(weights) <= _MAX_GROUP else _ROW_TRIALS)[:, None]
    steps = xp.empty_like(weights)
    scales: np.ndarray = np.empty(weights.shape[1], scale_type)
    at_once = (
        _GPU_ELEMENTS // (len(trials) * len(weights)) if arrays.on_gpu(weights) else ROWS_AT_ONCE
    )
    for start in range(0, weights.shape[1], at_once):
        rows = slice(start, start + at_once)
        modes = ids[rows]
        guess = _guess_spacing(weights[:, rows] + residual[:, rows], modes)
        tried = (guess * trials / STEPS[modes]).astype(scale_type)
        per_step = 1 / np.maximum(tried * STEPS[modes], np.float32(1e-12))
        factors = like(weights, per_step)
        found, misses = _round_in_blocks(
            like(weights, np.tile(TOPS[modes], len(trials))),
            (weights[:, None, rows] * factors).reshape(len(weights), -1),
            (residual[:, None, rows] * factors).reshape(len(weights), -1),
            *feed,
        )
        misses *= misses
        losses = to_numpy(xp.square(sizes / sizes.max()) @ misses).reshape(tried.shape)
        best, each = (losses / np.square(per_step)).argmin(0), np.arange(len(modes))
        steps[:, rows] = arrays.take(found, best * len(modes) + each, 1)
        scales[rows] = tried[best, each]
        del found, misses  # before the next rows' are made
    return steps, scales


def _guess_spacing(targets: Array, ids: np.ndarray) -> np.ndarray:
    xp = library(targets)
    covering = to_numpy(xp.amax(abs(targets), 0)) / (TOPS[ids] + np.float32(0.5))
    gaussian = _SPACINGS[ids] * np.sqrt(to_numpy(xp.square(targets).mean(0)))
    return np.where(TOPS[ids] > _FINE_TOP, covering, gaussian)


def _round_in_blocks(
    tops: Array, weights: Array, residual: Array, feed: Array | None = None
) -> tuple[Array, Array]:
    """As `feed_back`, but it overwrites the weights with their errors, and the residual too.

    On a GPU, launching a block's thousand small kernels takes far longer than running them.
    """
    steps = library(weights).empty_like(weights)
    if feed is None:
        residual += weights
        _snap_within(tops)(0, residual, steps)
        return steps, residual - steps
    for stop in range(len(weights), 0, -_MAX_GROUP):
        span = slice(max(stop - _MAX_GROUP, 0), stop)
        if stop < len(weights):
            residual[span] += feed[stop:, span].T @ weights[stop:]
        inputs = tops, weights[span], residual[span], feed[span, span]
        steps[span], residual[span] = arrays.replay(_round_block, *inputs)
        weights[span] -= steps[span]
    return steps, residual


def _round_block(tops: Array, weights: Array, residual: Array, feed: Array) -> tuple[Array, Array]:
    return feed_back(weights, residual, feed, _snap_within(tops))


def _snap_within(tops: Array) -> Snap:
    xp = library(tops)
    halves, bottoms = tops % 1, -tops  # an even number of levels has none at zero

    def snap(column: int, target: Array, out: Array) -> None:
        xp.round(target - halves, out=out)
        out += halves
        xp.maximum(xp.minimum(out, tops, out=out), bottoms, out=out)

    return snap


def feed_back(weights: Array, residual: Array, feed: Array, snap: Snap) -> tuple[Array, Array]:
    """The rounded weights, and how far each is from its target, in units of the spacing."""
    xp = library(weights)
    steps, errors, misses = xp.empty_like(weights), xp.empty_like(weights), weights + residual
    for stop in range(len(weights), 0, -_RUN):
        start = max(stop - _RUN, 0)
        misses[start:stop] += feed[stop:, start:stop].T @ errors[stop:]
        for column in reversed(range(start, stop)):
            target, step = misses[column], steps[column]
            target += feed[column + 1 : stop, column] @ errors[column + 1 : stop]
            snap(column, target, step)
            xp.subtract(weights[column], step, out=errors[column])
            target -= step
    return steps, misses
