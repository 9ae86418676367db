"""Integers in, a PackedMatrix out."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from vkq.errors import InputError
from vkq.weights.bits import to_planes
from vkq.weights.modes import MODES, PLANES_BY_ID, Mode, bipolar, mode_named
from vkq.weights.packed import BLOCK_ROWS, GROUPS, WHOLE_ROW, PackedMatrix, block_width, ceil_div

_NARROWEST_FIRST = sorted(MODES, key=lambda mode: mode.planes)
_CODES_AT_ONCE = 1 << 20  # keeps the temporaries of bit-slicing in the CPU's cache
# A kernel may unpack weights with f16 scales to f16. Its fma may round the product first, and that
# reaches 256 scales.
_MAX_HALF_SCALE = 255


def pack(
    values: ArrayLike,
    mode: str = "auto",
    *,
    bits: int | None = None,
    scales: ArrayLike | None = None,
) -> PackedMatrix:
    """Pack integers [N, K] into bit-planes.

    `mode` is "binary", "ternary", "quaternary", "bipolar" with `bits`, or "auto", which gives each
    block the narrowest mode that holds it exactly. `scales` is one number, one for each row, or
    [N, groups] for groups of 16, 32, 64 or 128 columns.
    """
    integers = _integer_matrix(values)
    if bits is not None and mode != "bipolar":
        raise InputError(f'bits= belongs to mode "bipolar", not to {mode!r}')
    group, table = (WHOLE_ROW, None) if scales is None else _scale_table(scales, integers.shape)
    width = block_width(integers.shape[1], group)
    ids: np.ndarray | Mode
    if mode == "auto":
        ids = _narrowest_modes(integers, width)
        codes = _mixed_codes(integers, ids, width)
    else:
        ids = bipolar(bits) if mode == "bipolar" else mode_named(mode)  # type: ignore[arg-type]
        _require_held(integers, ids)
        codes = ((integers.astype(np.int16) + ids.zero) // ids.step).astype(np.uint8)
    return replace(pack_codes(codes, ids, width), group=group, scales=table)


def pack_codes(codes: np.ndarray, modes: Mode | np.ndarray, width: int) -> PackedMatrix:
    """Pack valid uint8 codes [N, K], in one mode or by a map of mode ids. It has no scales yet."""
    rows, columns = codes.shape
    grid = ceil_div(rows, BLOCK_ROWS), ceil_div(columns, width)
    ids = np.full(grid, modes.id, np.uint8) if isinstance(modes, Mode) else modes
    words = np.empty(PLANES_BY_ID[ids].sum() * width, np.uint32)
    matrix = PackedMatrix((rows, columns), width, ids, words)
    planes = words.reshape(-1, BLOCK_ROWS, width // 32)
    tiles_at_once = max(1, _CODES_AT_ONCE // (BLOCK_ROWS * columns))
    for tile in range(0, grid[0], tiles_at_once):
        blocks = _as_blocks(codes[tile * BLOCK_ROWS : (tile + tiles_at_once) * BLOCK_ROWS], width)
        block_ids = ids[tile : tile + tiles_at_once].ravel()
        for mode in matrix.modes_used:
            chosen = np.flatnonzero(block_ids == mode.id)
            first = matrix.first_planes[tile * grid[1] + chosen]
            planes[first[:, None] + np.arange(mode.planes)] = to_planes(blocks[chosen], mode)
    return matrix


def _as_blocks(array: np.ndarray, width: int, fill: int = 0) -> np.ndarray:
    """[rows, columns] to [blocks, 32, width], padded with `fill`."""
    padding = (0, -array.shape[0] % BLOCK_ROWS), (0, -array.shape[1] % width)
    if padding != ((0, 0), (0, 0)):
        array = np.pad(array, padding, constant_values=fill)
    tiles = array.reshape(-1, BLOCK_ROWS, array.shape[1] // width, width)
    return tiles.swapaxes(1, 2).reshape(-1, BLOCK_ROWS, width)


def _integer_matrix(values: ArrayLike) -> np.ndarray:
    array = as_numbers(values, "values")
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"values must be a non-empty matrix [N, K], not of shape {array.shape}")
    if array.dtype.kind == "f":
        _require(array, np.isfinite(array) & (array == np.rint(array)), "is not an integer")
    if array.min() < -255 or array.max() > 255:
        wide = array.astype(np.float64)
        _require(array, np.abs(wide) <= 255, "fits no mode: the widest holds -255 to 255")
    return array.astype(np.int16)


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    """A caller's argument as an array of real numbers."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array: {error}") from None
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold integers or floats, not {array.dtype}")
    return array


def _require(values: np.ndarray, good: np.ndarray, complaint: str) -> None:
    if not good.all():
        row, column = divmod(int(np.argmin(good)), good.shape[1])
        raise InputError(f"value {values[row, column]} at [{row}, {column}] {complaint}")


def _require_held(values: np.ndarray, mode: Mode) -> None:
    _require(values, mode.holds(values), f"is outside mode {mode.name} ({mode.describe()})")


def _narrowest_modes(values: np.ndarray, width: int) -> np.ndarray:
    blocks = _as_blocks(values, width, fill=1)  # every mode holds 1
    lowest, highest = blocks.min((1, 2)), blocks.max((1, 2))
    all_odd = (np.bitwise_and.reduce(blocks, (1, 2)) & 1) == 1
    ids: np.ndarray = np.full(len(blocks), len(MODES), np.uint8)
    for mode in reversed(_NARROWEST_FIRST):
        fits = (lowest >= mode.lowest) & (highest <= mode.highest) & (all_odd | (mode.step == 1))
        ids[fits] = mode.id
    ids = ids.reshape(ceil_div(values.shape[0], BLOCK_ROWS), -1)
    if ids.max() == len(MODES):
        _require(
            values,
            (_by_element(ids, width, values.shape) < len(MODES)) | ((values & 1) == 1),
            f"fits no mode together with the rest of its {BLOCK_ROWS}x{width} block: "
            "a block holds -1 to 1, 0 to 3, or odd integers",
        )
    return ids


def _by_element(by_block: np.ndarray, width: int, shape: tuple[int, ...]) -> np.ndarray:
    return by_block.repeat(BLOCK_ROWS, 0).repeat(width, 1)[: shape[0], : shape[1]]


def _mixed_codes(values: np.ndarray, ids: np.ndarray, width: int) -> np.ndarray:
    zeros = np.array([mode.zero for mode in MODES], np.int16)[ids]
    shifts = np.array([mode.step - 1 for mode in MODES], np.int8)[ids]
    shifted = values + _by_element(zeros, width, values.shape)
    return (shifted >> _by_element(shifts, width, values.shape)).astype(np.uint8)


def _scale_table(scales: ArrayLike, shape: tuple[int, ...]) -> tuple[int, np.ndarray]:
    rows, columns = shape
    table = as_numbers(scales, "scales")
    narrow = table.dtype == np.float16 and (np.abs(table) <= _MAX_HALF_SCALE).all()
    with np.errstate(over="ignore"):
        table = table.astype(np.float16 if narrow else np.float32)
    if not np.isfinite(table).all():
        raise InputError("scales must be finite in float32")
    if table.shape in ((), (1,), (rows,), (rows, 1)):
        return WHOLE_ROW, np.broadcast_to(table.reshape(-1, 1), (rows, 1)).copy()
    for group in GROUPS:
        if table.shape == (rows, ceil_div(columns, group)):
            return group, table
    raise InputError(
        f"scales of shape {table.shape} do not fit values of shape {shape}: give one number, "
        f"{rows} numbers, or [{rows}, groups] for groups of 16, 32, 64 or 128 columns"
    )
