"""Packed projections as named arrays and an index: see docs/reference/saved-format.md."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from vkq.weights.modes import MODES, bipolar
from vkq.weights.packed import BLOCK_ROWS, GROUPS, WHOLE_ROW, PackedMatrix, ceil_div
from vkq.weights.projection import Projection, converted
from vkq.weights.sq import SqFormat, SqMatrix
from vkq.weights.transform import InputTransform, check_act_bits

Arrays = dict[str, np.ndarray]
Index = dict[str, dict[str, Any]]

_FLOATS = (np.float16, np.float32)
_TABLES = {"scales": _FLOATS, "offsets": _FLOATS, "centers": (np.int16,)}
_SWITCHES = ("rotate", "token_scale", "counted")
_VECTORS = ("smoothing", "permutation")
_WIDE = ("wide_blocks", "wide_in_block")


def uses_sq(index: Index) -> bool:
    return any(key in entry for entry in index.values() for key in ("sq", *_WIDE))


def encode(projections: Iterable[Projection]) -> tuple[Index, Arrays]:
    """The index and the arrays that store these projections.

    Biases are left out. A vector that several transforms share is stored once.
    """
    index: Index = {}
    arrays: Arrays = {}
    owners: dict[int, str] = {}
    for projection in projections:
        name, matrix = projection.name, converted(projection.matrix)
        if not isinstance(matrix, PackedMatrix):
            arrays[name] = matrix.data
            continue
        parts = {"modes": matrix.modes, "words": matrix.words, **matrix.tables}
        arrays |= {f"{name}.{key}": array for key, array in parts.items()}
        entry = index[name] = {
            "shape": [int(size) for size in matrix.shape],
            "width": int(matrix.width),
            "group": int(matrix.group),
            "center": float(matrix.center),
            "act_bits": int(projection.transform.act_bits),
            **{key: bool(getattr(projection.transform, key)) for key in _SWITCHES},
        }
        if isinstance(matrix, SqMatrix):
            entry["sq"] = asdict(matrix.sq)
        entry |= {key: int(n) for key in _WIDE if (n := getattr(projection.transform, key))}
        for key in _VECTORS:
            if (vector := getattr(projection.transform, key)) is not None:
                entry[key] = owners.setdefault(id(vector), f"{name}.{key}")
                arrays[entry[key]] = vector if key == "smoothing" else np.asarray(vector, np.int32)
    return index, arrays


def decode(name: str, entry: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Projection:
    """The projection that `encode` stored.

    Raises KeyError, TypeError or ValueError if the parts do not belong together.
    """
    rows, columns = entry["shape"]
    tables: dict[str, Any] = {key: arrays.get(f"{name}.{key}") for key in _TABLES}
    modes, words = arrays[f"{name}.modes"], arrays[f"{name}.words"]
    width, group, center = entry["width"], entry["group"], float(entry["center"])
    matrix = PackedMatrix((rows, columns), width, modes, words, group, center=center, **tables)
    settings: dict[str, Any] = {key: bool(entry[key]) for key in _SWITCHES}
    settings |= {key: arrays[entry[key]] for key in _VECTORS if key in entry}
    settings |= {key: entry[key] for key in _WIDE if key in entry}
    transform = InputTransform(entry["act_bits"], **settings)
    _check_matrix(matrix)
    if "sq" in entry:
        matrix = _as_sq(matrix, entry["sq"], arrays[f"{name}.ratios"], arrays[f"{name}.highs"])
    _check_transform(transform, matrix)
    return Projection(name, matrix, transform)


def _check_matrix(matrix: PackedMatrix) -> None:
    """Refuses a matrix whose parts disagree, since a kernel would read outside it."""
    (rows, columns), width, group = matrix.shape, matrix.width, matrix.group
    _require(all(type(size) is int for size in (rows, columns, width, group)), "sizes")
    _require(width in (64, 128) and group in (WHOLE_ROW, *GROUPS) and group <= width, "group")
    grid = ceil_div(rows, BLOCK_ROWS), ceil_div(columns, width)
    modes, words = matrix.modes, matrix.words
    _require(modes.dtype == np.uint8 and modes.shape == grid and modes.max() < len(MODES), "modes")
    _require(
        words.dtype == np.uint32 and words.shape == (matrix.first_planes[-1] * width,), "words"
    )
    groups = ceil_div(columns, group) if group else 1
    for key, table in matrix.tables.items():
        _require(table.dtype in _TABLES[key] and table.shape == (rows, groups), key)


def _as_sq(
    low: PackedMatrix, settings: Mapping[str, int], ratios: np.ndarray, highs: np.ndarray
) -> SqMatrix:
    _require(all(type(size) is int for size in dict(settings).values()), "sq")
    sq, width = SqFormat(**settings), low.width
    grid = low.shape[0], low.modes.shape[1]
    _require(low.modes_used == (bipolar(sq.low_bits),) and low.center == 0, "modes")
    _require(low.group == width and low.shape[1] % width == 0, "group")
    _require(low.tables.keys() == {"scales"}, "scales")
    _require(ratios.dtype == np.uint8 and ratios.shape == grid, "ratios")
    _require(ratios.max() <= sq.most_ratio, "ratios")
    _require(highs.dtype == np.uint32 and highs.shape == (*grid, sq.high_words(width)), "highs")
    matrix = SqMatrix(
        low.shape, width, low.modes, low.words, width, low.scales, sq=sq, ratios=ratios, highs=highs
    )
    _require(matrix.marks_match(), "marks of high weights")
    return matrix


def _check_transform(transform: InputTransform, matrix: PackedMatrix) -> None:
    check_act_bits(transform.act_bits)
    _require(not transform.rotate or matrix.shape[1] % matrix.width == 0, "rotation")
    limits = matrix.modes.shape[1], matrix.width - 1
    for key, most in zip(_WIDE, limits, strict=True):
        count = getattr(transform, key)
        _require(type(count) is int and 0 <= count <= (0 if transform.token_scale else most), key)
    if (smoothing := transform.smoothing) is not None:
        _require(smoothing.dtype in _FLOATS and bool(np.isfinite(smoothing).all()), "smoothing")
    if (order := transform.permutation) is not None:
        complete = np.array_equal(np.sort(order), np.arange(order.size))
        _require(order.dtype == np.int32 and complete, "permutation")


def _require(valid: bool, part: str) -> None:
    if not valid:
        raise ValueError(f"invalid {part}")
