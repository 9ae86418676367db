"""Where each block type keeps its codes and scales.

Each function takes uint8 [blocks, bytes], and returns the fields as they are stored, in the order
of the weights. Base-3 digits aside, these only move bits, which packing.py relies on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_NOTHING = np.empty((0, 0), np.uint8)


class Fields(NamedTuple):
    """Codes and indices are functions, as a scan of the scales has no need of them."""

    codes: Callable[[], np.ndarray]  # unsigned; of a vector type, the signs
    halves: np.ndarray = _NOTHING  # the bytes of the block's f16 scale, and then of any offset
    subs: tuple[np.ndarray, ...] = ()  # for each group, its own scale, and then any offset
    indices: Callable[[], np.ndarray] = lambda: _NOTHING  # of the vectors, as uint16


def q1_0(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _bits(blocks[:, 2:]), blocks[:, :2])


def q2_0(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _fields(blocks[:, 2:], bits=2, stride=1), blocks[:, :2])


def tq1_0(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _three_runs(blocks, 32, 48, 52), blocks[:, 52:])


def ptq1_0(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _three_runs(blocks, 16, 24, 26), blocks[:, 26:])


def tq2_0(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _fields(blocks[:, :64], bits=2, stride=32), blocks[:, 64:])


def i2_s(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _fields(blocks, bits=2, stride=32, high_first=True))


def q4(blocks: np.ndarray) -> Fields:
    """Q4_0, IQ4_NL, and Q4_1 with its offset."""
    return Fields(lambda: _fields(blocks[:, -16:], bits=4, stride=16), blocks[:, :-16])


def q5(blocks: np.ndarray) -> Fields:
    """Q5_0, and Q5_1 with its offset."""

    def codes() -> np.ndarray:
        return _fields(blocks[:, -16:], bits=4, stride=16) + 16 * _bits(blocks[:, -20:-16])

    return Fields(codes, blocks[:, :-20])


def q8_0(blocks: np.ndarray) -> Fields:
    return Fields(lambda: blocks[:, 2:] ^ 0x80, blocks[:, :2])  # adds 128 to a signed byte


def q2_k(blocks: np.ndarray) -> Fields:
    subs = blocks[:, :16] & 15, blocks[:, :16] >> 4
    return Fields(lambda: _fields(blocks[:, 16:80], bits=2, stride=32), blocks[:, 80:], subs)


def q3_k(blocks: np.ndarray) -> Fields:
    def codes() -> np.ndarray:
        low = _fields(blocks[:, 32:96], bits=2, stride=32)
        return low + 4 * _fields(blocks[:, :32], bits=1, stride=32)

    subs = _fields(blocks[:, 96:104], bits=4, stride=8)
    subs += 16 * _fields(blocks[:, 104:108], bits=2, stride=4)
    return Fields(codes, blocks[:, 108:], (subs,))


def q4_k(blocks: np.ndarray) -> Fields:
    return Fields(
        lambda: _fields(blocks[:, 16:], bits=4, stride=32), blocks[:, :4], _six_bits(blocks)
    )


def q5_k(blocks: np.ndarray) -> Fields:
    def codes() -> np.ndarray:
        low = _fields(blocks[:, 48:], bits=4, stride=32)
        return low + 16 * _fields(blocks[:, 16:48], bits=1, stride=32)

    return Fields(codes, blocks[:, :4], _six_bits(blocks))


def q6_k(blocks: np.ndarray) -> Fields:
    def codes() -> np.ndarray:
        low = _fields(blocks[:, :128], bits=4, stride=64)
        return low + 16 * _fields(blocks[:, 128:192], bits=2, stride=32)

    return Fields(codes, blocks[:, 208:], (blocks[:, 192:208] ^ 0x80,))


def iq4_xs(blocks: np.ndarray) -> Fields:
    subs = _fields(blocks[:, 4:8], bits=4, stride=1) + 16 * _fields(
        blocks[:, 2:4], bits=2, stride=1
    )
    return Fields(lambda: _fields(blocks[:, 8:], bits=4, stride=16), blocks[:, :2], (subs,))


def mxfp4(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _fields(blocks[:, 1:], bits=4, stride=16), subs=(blocks[:, :1],))


def mxfp4_in_pairs(blocks: np.ndarray) -> Fields:
    """As safetensors order the codes: a byte has two neighbours."""
    return Fields(lambda: _fields(blocks[:, 1:], bits=4, stride=1), subs=(blocks[:, :1],))


def nvfp4(blocks: np.ndarray) -> Fields:
    return Fields(lambda: _fields(blocks[:, 4:], bits=4, stride=8), subs=(blocks[:, :4],))


def iq2_xxs(blocks: np.ndarray) -> Fields:
    runs = blocks[:, 2:].reshape(len(blocks), 8, 2, 4)  # four indices, then a word of the rest
    low, rest = (runs[:, :, i].reshape(len(blocks), -1) for i in (0, 1))
    return _with_packed_signs(blocks, low, rest)


def iq3_xxs(blocks: np.ndarray) -> Fields:
    return _with_packed_signs(blocks, blocks[:, 2:66], blocks[:, 66:])


def iq2_xs(blocks: np.ndarray) -> Fields:
    words, subs = _words(blocks[:, 2:66], "<u2"), _fields(blocks[:, 66:], bits=4, stride=1)
    return Fields(
        lambda: _bits((words >> 9).astype(np.uint8)), blocks[:, :2], (subs,), lambda: words & 511
    )


def iq2_s(blocks: np.ndarray) -> Fields:
    def indices() -> np.ndarray:
        return _joined(blocks[:, 2:34], _fields(blocks[:, 66:74], bits=2, stride=1))

    subs = _fields(blocks[:, 74:], bits=4, stride=1)
    return Fields(lambda: _bits(blocks[:, 34:66]), blocks[:, :2], (subs,), indices)


def iq3_s(blocks: np.ndarray) -> Fields:
    def indices() -> np.ndarray:
        return _joined(blocks[:, 2:66], _bits(blocks[:, 66:74]))

    subs = _fields(blocks[:, 106:], bits=4, stride=1)
    return Fields(lambda: _bits(blocks[:, 74:106]), blocks[:, :2], (subs,), indices)


def iq1_s(blocks: np.ndarray) -> Fields:
    words = _words(blocks[:, 34:], "<u2")  # four times three bits of an index, then a sub-scale
    subs = (words >> 12).astype(np.uint8)
    return Fields(
        lambda: _NOTHING,
        blocks[:, :2],
        (subs,),
        lambda: _joined(blocks[:, 2:34], _spread(words, 3)),
    )


def iq1_m(blocks: np.ndarray) -> Fields:
    def indices() -> np.ndarray:
        return _joined(blocks[:, :32], _fields(blocks[:, 32:48], bits=4, stride=1))

    words = _words(
        blocks[:, 48:], "<u2"
    )  # four sub-scales of three bits, then a quarter of the f16
    half = ((words >> 12) << np.arange(0, 16, 4)).sum(1, keepdims=True).astype("<u2")
    return Fields(lambda: _NOTHING, half.view(np.uint8), (_spread(words, 3),), indices)


def _with_packed_signs(blocks: np.ndarray, low: np.ndarray, rest: np.ndarray) -> Fields:
    """Each word of `rest` has four times seven signs, and then a sub-scale."""
    words = _words(rest, "<u4")
    subs = (words >> 28).astype(np.uint8)
    return Fields(
        lambda: _bits(_spread(words, 7)), blocks[:, :2], (subs,), lambda: low.astype(np.uint16)
    )


def _six_bits(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bytes 4 to 11 serve groups 0 to 3, and lend their top bits to the nibbles of the others."""
    whole, nibbles = blocks[:, 4:12], _fields(blocks[:, 12:16], bits=4, stride=4)
    early, late = whole & 63, nibbles + 16 * (whole >> 6)
    return np.hstack([early[:, :4], late[:, :4]]), np.hstack([early[:, 4:], late[:, 4:]])


def _words(data: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(data).view(dtype)


def _spread(words: np.ndarray, bits: int) -> np.ndarray:
    """The first four fields of each word, as bytes."""
    fields = words[..., None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype) & (1 << bits) - 1
    return fields.astype(np.uint8).reshape(len(words), -1)


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint16) << 8 | low


def _bits(data: np.ndarray) -> np.ndarray:
    return np.unpackbits(data.ravel(), bitorder="little").reshape(len(data), -1)


def _fields(data: np.ndarray, bits: int, stride: int, high_first: bool = False) -> np.ndarray:
    """Each run of `stride` bytes gives the first field of all its bytes, then the second..."""
    # NumPy is slow on short rows, so shift everything at once, then move each run as one item.
    flat, run = data.ravel(), np.dtype(f"V{stride}" if stride > 1 else "u1")
    shifts = range(0, 8, bits)[:: -1 if high_first else 1]
    fields = [((flat >> shift) & (2**bits - 1)).view(run) for shift in shifts]
    return np.stack(fields, axis=1).view(np.uint8).reshape(len(data), -1)


def _three_runs(blocks: np.ndarray, *ends: int) -> np.ndarray:
    first, second, last, _ = np.hsplit(blocks, ends)
    return np.hstack([_trits(first, 5), _trits(second, 5), _trits(last, 4)])


def _trits(data: np.ndarray, count: int) -> np.ndarray:
    """A byte is a fraction of 256, whose base-3 digits come out as it is tripled."""
    fraction, digits = data.astype(np.uint16), []
    for _ in range(count):
        fraction *= 3
        digits.append((fraction >> 8).astype(np.uint8))
        fraction &= 255
    return np.hstack(digits)
