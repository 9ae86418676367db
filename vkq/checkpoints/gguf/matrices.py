"""A tensor's blocks as a matrix of bit-planes: the same codes, in another order."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkq.checkpoints.bit_pairs import has_fourth_code
from vkq.checkpoints.gguf.blocks import Unpacked
from vkq.checkpoints.gguf.tensor_types import BlockType, FloatType
from vkq.checkpoints.gguf.tensors import Tensor
from vkq.checkpoints.unpacked import as_low_bit, fits_halves
from vkq.errors import ModelError
from vkq.weights.deferred import Convert, DeferredMatrix, row_runs
from vkq.weights.dense import DenseMatrix, to_float32
from vkq.weights.modes import QUATERNARY
from vkq.weights.pack import pack_codes
from vkq.weights.packed import WHOLE_ROW, PackedMatrix, block_width, ceil_div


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
    return DeferredMatrix((rows, columns), partial(_scan, tensor, kind, order))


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


def _scan(tensor: Tensor, kind: BlockType, order: np.ndarray | None) -> Convert:
    """One table entry for a row, and 16 bits for an entry, wherever that loses nothing."""
    if kind.widened:  # its tables come only from decoding it, and it is rounded in any case
        return partial(_pack, tensor, kind, order, False, np.float16)
    by_row = narrow = True  # BitNet in TQ2_0 is both
    for run in row_runs(*tensor.shape):
        blocks, _ = _blocks(tensor, kind, run)
        # Code 3 is twice the scale. One mode for all spares a mode map and zero points.
        if has_fourth_code(blocks[:, slice(*kind.pairs)]):
            kind = replace(kind, mode=QUATERNARY)
        for table in _unpack(tensor, kind, blocks, run)[1].values():
            by_row = by_row and bool((table == table[:, :1]).all())
            narrow = narrow and fits_halves(table)
    return partial(_pack, tensor, kind, order, by_row, np.float16 if narrow else np.float32)


def _pack(
    tensor: Tensor,
    kind: BlockType,
    order: np.ndarray | None,
    by_row: bool,
    table_type: type,
    start: int,
    stop: int,
) -> PackedMatrix:
    run, mode, columns = slice(start, stop), kind.mode, tensor.shape[1]
    picked: slice | np.ndarray = slice(None)
    if order is not None:
        stored = order[run]
        run, picked = slice(int(stored.min()), int(stored.max()) + 1), stored - stored.min()
    blocks, skipped = _blocks(tensor, kind, run)
    unpacked, tables = _unpack(tensor, kind, blocks, run)
    codes = unpacked.codes().ravel()[skipped:][: (run.stop - run.start) * columns]
    packed = pack_codes(codes.reshape(-1, columns)[picked], mode, block_width(columns, kind.group))
    entries = slice(1 if by_row else None)
    tables = {name: table[picked, entries].astype(table_type) for name, table in tables.items()}
    return replace(
        packed,
        group=WHOLE_ROW if by_row else kind.group,
        scales=tables["scales"],
        offsets=tables.get("offsets"),
        center=float(mode.step * kind.zero - mode.zero),
    )


def _blocks(tensor: Tensor, kind: BlockType, run: slice) -> tuple[np.ndarray, int]:
    """The blocks of these rows, and the weights before them: I2_S may start within a block."""
    first, skipped = divmod(run.start * tensor.shape[1], kind.block_weights)
    last = ceil_div(run.stop * tensor.shape[1], kind.block_weights)
    data = tensor.data[first * kind.block_bytes : last * kind.block_bytes]
    return data.reshape(-1, kind.block_bytes), skipped


def _unpack(
    tensor: Tensor, kind: BlockType, blocks: np.ndarray, run: slice
) -> tuple[Unpacked, dict[str, np.ndarray]]:
    """With the tables by row, and scaled for the mode's values."""
    rows = run.stop - run.start
    with np.errstate(all="ignore"):  # the tables are checked instead
        _, scales, offsets = unpacked = kind.unpack(blocks)
        if scales is None:
            scales = tensor.data[-kind.tail :][:4].view("<f4").repeat(rows)
        # A mode's value is step * code - mode.zero, so code - kind.zero is (value - center) / step.
        tables = {"scales": scales.reshape(rows, -1) / np.float32(kind.mode.step)}
    if offsets is not None:
        tables["offsets"] = offsets.reshape(rows, -1)
    if not all(np.isfinite(table).all() for table in tables.values()):
        raise ModelError(f"tensor {tensor.name} holds NaN or infinity: get an undamaged checkpoint")
    return unpacked, tables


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
