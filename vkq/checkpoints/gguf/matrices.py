"""A tensor's blocks as a matrix of bit-planes: the same codes, in another order."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from vkq.checkpoints.bit_pairs import has_fourth_code
from vkq.checkpoints.gguf.decoding import codes_of, tables_of
from vkq.checkpoints.gguf.packing import packing_of
from vkq.checkpoints.gguf.tensor_types import BlockType, FloatType
from vkq.checkpoints.gguf.tensors import Tensor
from vkq.checkpoints.unpacked import as_low_bit, fits_halves
from vkq.errors import ModelError
from vkq.weights.converter import Converter
from vkq.weights.deferred import DeferredMatrix, row_runs
from vkq.weights.dense import DenseMatrix, to_float32
from vkq.weights.format import Scales
from vkq.weights.layout import format_of
from vkq.weights.modes import QUATERNARY
from vkq.weights.packed import WHOLE_ROW, block_width, ceil_div
from vkq.weights.raw import RawRows, in_order


def read_matrix(tensor: Tensor, paired_head: int = 0) -> DenseMatrix | DeferredMatrix:
    """`paired_head` is the size of a head whose rows are stored as RoPE's pairs, or 0."""
    if len(tensor.shape) != 2:
        raise ModelError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, which is not a matrix: "
            "get an undamaged checkpoint"
        )
    _require_whole_heads(tensor, paired_head)
    kind, (rows, columns) = tensor.type, tensor.shape
    order = _in_halves(np.arange(rows), paired_head) if paired_head else None
    if isinstance(kind, FloatType):
        floats = DenseMatrix(tensor.data.view(kind.dtype).reshape(tensor.shape), order)
        return as_low_bit(floats) or floats
    scan = cache(partial(_scan, tensor, kind, order))
    return DeferredMatrix((rows, columns), scan, partial(_raw, tensor, kind, order, scan))


def read_vector(tensor: Tensor, paired_head: int = 0) -> np.ndarray:
    if len(tensor.shape) != 1:
        raise ModelError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, which is not a vector: "
            "get an undamaged checkpoint"
        )
    _require_whole_heads(tensor, paired_head)
    if isinstance(tensor.type, FloatType):
        vector = to_float32(tensor.data.view(tensor.type.dtype))
    else:
        vector = read_matrix(replace(tensor, shape=(1, *tensor.shape))).to_float()[0]
    return _in_halves(vector, paired_head)


def _raw(
    tensor: Tensor, kind: BlockType, order: np.ndarray | None, scan: Callable[[], Converter]
) -> RawRows | None:
    """The rows as they are, if a device can repack them."""
    (rows, columns), runs = tensor.shape, row_runs(*tensor.shape)
    if kind.base_3 or columns % kind.block_weights:
        return None
    data = tensor.data[: len(tensor.data) - kind.tail].reshape(rows, -1)
    order, width = in_order(rows) if order is None else order, block_width(columns, kind.group)
    if kind.group not in (16, 32):
        scales = _unpack(tensor, kind, _blocks(tensor, kind, runs[0])[0], runs[0])["scales"]
        if (scales == scales[:, :1]).all():
            # Faster kernels serve one scale for a row, as BitNet has. The host finds out.
            tables = scan().without_planes
            codes = packing_of(
                replace(kind, mode=scan().mode, group=width, scales=Scales.NONE), width
            )
            unit = replace(format_of(tables(0, 1)), columns=codes.unit.columns)
            return RawRows(
                replace(codes, unit=unit, name="planes of " + kind.name),
                columns,
                data,
                order,
                tables=tables,
            )
    if any(kind.pairs):
        kind = _with_true_mode(kind, data.reshape(-1, kind.block_bytes))
    return RawRows(packing_of(kind, width), columns, data, order)


def _with_true_mode(kind: BlockType, blocks: np.ndarray) -> BlockType:
    """Code 3 is twice the scale. One mode for all spares a mode map and zero points."""
    pairs = blocks[:, slice(*kind.pairs)]
    return replace(kind, mode=QUATERNARY) if has_fourth_code(pairs) else kind


def _scan(tensor: Tensor, kind: BlockType, order: np.ndarray | None) -> Converter:
    """One table entry for a row, and 16 bits for an entry, wherever that loses nothing."""
    # BitNet in TQ2_0 is both. Small groups stay, as activations are rounded by them.
    by_row, narrow, columns = kind.group not in (16, 32), True, tensor.shape[1]
    for run in row_runs(*tensor.shape):
        blocks, _ = _blocks(tensor, kind, run)
        kind = _with_true_mode(kind, blocks)
        for table in _unpack(tensor, kind, blocks, run).values():
            by_row = by_row and bool((table == table[:, :1]).all())
            narrow = narrow and fits_halves(table)

    def codes(start: int, stop: int) -> np.ndarray:
        run, picked = _stored_rows(order, start, stop)
        blocks, skipped = _blocks(tensor, kind, run)
        stream = codes_of(kind, kind.fields(blocks)).ravel()[skipped:]
        return stream[: (run.stop - run.start) * columns].reshape(-1, columns)[picked]

    def tables(start: int, stop: int) -> dict[str, Any]:
        (run, picked), entries = _stored_rows(order, start, stop), slice(1 if by_row else None)
        found = _unpack(tensor, kind, _blocks(tensor, kind, run)[0], run)
        dtype = np.float16 if narrow else np.float32
        arrays = {name: table[picked, entries].astype(dtype) for name, table in found.items()}
        return {"group": WHOLE_ROW if by_row else kind.group, "center": kind.center, **arrays}

    return Converter(columns, kind.mode, block_width(columns, kind.group), codes, tables)


def _stored_rows(
    order: np.ndarray | None, start: int, stop: int
) -> tuple[slice, slice | np.ndarray]:
    """The run of the file's rows that holds these, and their places in it."""
    if order is None:
        return slice(start, stop), slice(None)
    stored = order[start:stop]
    return slice(int(stored.min()), int(stored.max()) + 1), stored - stored.min()


def _blocks(tensor: Tensor, kind: BlockType, run: slice) -> tuple[np.ndarray, int]:
    """The blocks of these rows, and the weights before them: I2_S may start within a block."""
    first, skipped = divmod(run.start * tensor.shape[1], kind.block_weights)
    last = ceil_div(run.stop * tensor.shape[1], kind.block_weights)
    data = tensor.data[first * kind.block_bytes : last * kind.block_bytes]
    return data.reshape(-1, kind.block_bytes), skipped


def _unpack(
    tensor: Tensor, kind: BlockType, blocks: np.ndarray, run: slice
) -> dict[str, np.ndarray]:
    """The blocks' tables by row, scaled for the mode's values."""
    rows = run.stop - run.start
    tables: dict[str, np.ndarray]
    with np.errstate(all="ignore"):  # the tables are checked instead
        if kind.tail:
            tables = {"scales": tensor.data[-kind.tail :][:4].view("<f4").repeat(rows)}
        else:
            tables = tables_of(kind, kind.fields(blocks))
        tables["scales"] = tables["scales"] / np.float32(kind.mode.step)
    tables = {name: table.reshape(rows, -1) for name, table in tables.items()}
    if not all(np.isfinite(table).all() for table in tables.values()):
        raise ModelError(f"tensor {tensor.name} holds NaN or infinity: get an undamaged checkpoint")
    return tables


def _in_halves(rows: np.ndarray, paired_head: int) -> np.ndarray:
    """Rows 2i and 2i + 1 of each head go to place i of its first half and of its second."""
    if not paired_head:
        return rows
    pairs = rows.reshape(len(rows) // paired_head, paired_head // 2, 2, -1)
    return pairs.swapaxes(1, 2).reshape(rows.shape)


def _require_whole_heads(tensor: Tensor, paired_head: int) -> None:
    if paired_head and (paired_head % 2 or tensor.shape[0] % paired_head):
        raise ModelError(
            f"tensor {tensor.name} has shape {list(tensor.shape)}, which is not whole heads of "
            f"{paired_head} paired rows: get a file whose metadata belongs to its weights"
        )
