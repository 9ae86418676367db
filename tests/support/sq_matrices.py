"""Random matrices in SQ-format, with their integers worked out apart from vkq."""

import numpy as np

from vkq.weights.sq import pack_sq


def random_sq(rng, sq, rows, columns, width, scaled=False):
    """The matrix, and its weights. Every value of both grids turns up, and every ratio."""
    low_top, high_top = 2 ** (sq.low_bits - 1) - 1, 2 ** (sq.high_bits - 1) - 1
    ranks = rng.random((rows, columns // sq.bank, sq.bank)).argsort(2)
    ranks[0], ranks[-1] = np.arange(sq.bank), np.arange(sq.bank)[::-1]  # marks all at one end
    is_high = ranks.reshape(rows, columns) < sq.kept
    low = rng.integers(-low_top, low_top + 1, (rows, columns))
    high = rng.integers(-high_top - 1, high_top + 1, (rows, columns))
    ratios = rng.integers(1, 127 // low_top + 1, (rows, columns // width)).astype(np.uint8)
    scales = rng.uniform(-1, 1, ratios.shape).astype(np.float16) if scaled else None
    matrix = pack_sq(np.where(is_high, high, low).astype(np.int8), is_high, ratios, scales, sq)
    weights = np.where(is_high, high, low * ratios.repeat(width, 1))
    return matrix, weights * scales.astype(np.float64).repeat(width, 1) if scaled else weights
