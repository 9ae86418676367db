"""Float matrices that are binary or ternary weights with their scales multiplied in, as TriLM's."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkq.weights.deferred import DeferredMatrix, row_runs
from vkq.weights.dense import DenseMatrix, to_float32
from vkq.weights.modes import BINARY, TERNARY, Mode
from vkq.weights.pack import pack_codes
from vkq.weights.packed import WHOLE_ROW, PackedMatrix, block_width, ceil_div

_GROUPS = (WHOLE_ROW, 128, 64, 32)  # a matrix trained in shards has a scale for each shard
_SAMPLE_ROWS = 4


def as_low_bit(matrix: DenseMatrix) -> DeferredMatrix | None:
    """The matrix as exact binary or ternary weights, or None, which a few rows suffice to tell."""
    if not _scan(matrix.data[:: ceil_div(matrix.shape[0], _SAMPLE_ROWS)], _GROUPS[-1]):
        return None
    for group in _GROUPS:
        if found := _scan(matrix.data, group):
            break
    else:
        return None
    convert = partial(_pack, matrix, group, *found)
    return DeferredMatrix.converted_by(matrix.shape, convert)


def fits_halves(floats: np.ndarray) -> bool:
    """Whether float16 would lose nothing."""
    with np.errstate(over="ignore"):
        return np.array_equal(floats.astype(np.float16), floats)


def _scan(array: np.ndarray, group: int) -> tuple[Mode, type] | None:
    """The mode and the type of the scales, if each group has one magnitude besides zero."""
    mode, narrow, columns = BINARY, True, array.shape[1]
    for run in row_runs(*array.shape):
        magnitudes, sizes = _magnitudes(array[run], group)
        lesser = magnitudes != sizes.repeat(group or columns, 1)[:, :columns]
        scales = to_float32(sizes.view(array.dtype))
        if (lesser & (magnitudes != 0)).any() or not np.isfinite(scales).all():
            return None
        mode = TERNARY if lesser.any() else mode
        narrow = narrow and fits_halves(scales)
    return mode, np.float16 if narrow else np.float32


def _pack(
    matrix: DenseMatrix, group: int, mode: Mode, scale_type: type, start: int, stop: int
) -> PackedMatrix:
    array = matrix.row_slice(start, stop).data
    magnitudes, sizes = _magnitudes(array, group)
    codes = (array.view(f"i{array.itemsize}") > 0).view(np.uint8)
    if mode is TERNARY:
        codes = 2 * codes + (magnitudes == 0)
    packed = pack_codes(codes, mode, block_width(array.shape[1], group))
    scales = to_float32(sizes.view(array.dtype))
    return replace(packed, group=group, scales=scales.astype(scale_type))


def _magnitudes(array: np.ndarray, group: int) -> tuple[np.ndarray, np.ndarray]:
    """The bits of each weight without its sign, and the largest of each group."""
    bits, columns = array.view(f"u{array.itemsize}"), array.shape[1]
    magnitudes = bits & bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    return magnitudes, np.maximum.reduceat(magnitudes, np.arange(0, columns, group or columns), 1)
