"""A block type's fields as numbers: codes of its mode, and float32 scales and offsets."""

import numpy as np

from vkq.checkpoints.gguf.blocks import Fields
from vkq.checkpoints.gguf.tensor_types import BlockType
from vkq.weights.format import Scales, Spare


def codes_of(kind: BlockType, fields: Fields) -> np.ndarray:
    """The codes, as uint8 [blocks, weights]."""
    codes = fields.codes() if kind.grid is None else _vector_codes(kind, kind.grid(), fields)
    return np.array(kind.table_codes, np.uint8)[codes] if kind.table else codes


def tables_of(kind: BlockType, fields: Fields) -> dict[str, np.ndarray]:
    """The scales and any offsets, as [blocks, groups]."""
    factor = np.float32(2.0**-kind.shift)
    if kind.scales == Scales.E8M0:
        return {"scales": np.ldexp(factor, fields.subs[0].astype(np.int32) - 127)}
    if kind.scales == Scales.UE4M3:
        return {"scales": factor * _ue4m3(fields.subs[0])}
    halves = np.ascontiguousarray(fields.halves).view("<f2").astype(np.float32)
    scales, offsets = factor * halves[:, :1], halves[:, 1:]
    if kind.scales == Scales.HALF:
        scales = scales.repeat(kind.block_weights // kind.group, 1)
    else:
        subs = fields.subs[0] & 7 if kind.spare == Spare.INDEX_IN_SUB_SCALE else fields.subs[0]
        scales = scales * (kind.sub.step * subs.astype(np.float32) - kind.sub.zero)
        offsets = -offsets * fields.subs[1] if kind.offsets else offsets
    return {"scales": scales, "offsets": offsets} if kind.offsets else {"scales": scales}


def _vector_codes(kind: BlockType, grid: np.ndarray, fields: Fields) -> np.ndarray:
    indices = fields.indices()
    if kind.spare == Spare.INDEX_IN_SUB_SCALE:
        indices = indices | (fields.subs[0] >> 3).astype(np.uint16).repeat(4, 1) << 11
    codes = grid[indices].reshape(len(indices), -1)
    if not kind.signed:
        return codes
    signs = fields.codes()
    if kind.spare != Spare.NONE:
        signs[:, 7::8] = np.bitwise_xor.reduce(signs.reshape(len(signs), -1, 8), axis=2)
    return np.where(signs, -codes, codes)  # as bytes, this mirrors them about 128


def _ue4m3(stored: np.ndarray) -> np.ndarray:
    """As in llama.cpp, the code of NaN is read as zero."""
    exponent, mantissa = (stored >> 3 & 15).astype(np.int32), (stored & 7).astype(np.float32)
    value = np.ldexp(np.where(exponent, mantissa + 8, mantissa), np.maximum(exponent, 1) - 10)
    return np.where(stored == 0x7F, np.float32(0), value)
