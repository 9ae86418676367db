"""SQ-format (arXiv 2512.05409): dense low-precision weights, and a few of each bank at high.

The two grids are nested, so a block is integers that fit int8, under one scale. A kernel can then
merge the parts as it unpacks them, and its sums stay exact.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vkq.errors import InputError
from vkq.weights.modes import bipolar
from vkq.weights.pack import pack_codes
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix, ceil_div

BANKS = (4, 8, 16, 32, 64)

_COLUMN_OF_BIT = np.arange(32).reshape(8, 4).T.ravel()  # see bits.py


@dataclass(frozen=True)
class SqFormat:
    bank: int  # adjacent columns of a row
    kept: int  # of each bank, at high precision
    high_bits: int
    low_bits: int

    def __post_init__(self) -> None:
        """The limits let a kernel hold a row's block in the registers of an 8-bit one."""
        if self.bank not in BANKS:
            raise InputError(f"a bank is 4, 8, 16, 32 or 64 weights, not {self.bank}")
        if not 1 <= self.kept <= self.bank // 2:
            raise InputError(f"a bank of {self.bank} cannot keep {self.kept} weights")
        if not 2 <= self.low_bits <= 4:
            raise InputError(f"the low width must be 2, 3 or 4 bits, not {self.low_bits}")
        if not self.low_bits < self.high_bits <= 8:
            raise InputError(
                f"the high width must be {self.low_bits + 1} to 8 bits, not {self.high_bits}"
            )

    @classmethod
    def of(
        cls, bank: int = 32, sparsity: float = 0.5, high_bits: int = 8, low_bits: int = 4
    ) -> "SqFormat":
        """The format with this `sparsity`: the share that stays at low precision."""
        kept = bank * (1 - sparsity)
        if bank in BANKS and kept not in range(1, bank // 2 + 1):
            raise InputError(
                f"a sparsity of {sparsity:g} does not suit banks of {bank}: "
                f"use a multiple of 1/{bank} from 0.5 to {1 - 1 / bank:g}"
            )
        return cls(bank, int(kept) if bank in BANKS else 0, high_bits, low_bits)

    @property
    def name(self) -> str:
        return f"sq{self.high_bits}/{self.low_bits}"

    @property
    def sparsity(self) -> float:
        return 1 - self.kept / self.bank

    @property
    def low_top(self) -> int:
        """The largest value of the low grid.

        The low grid is symmetric, which frees its most negative code to mark high weights.
        """
        return (1 << self.low_bits - 1) - 1

    @property
    def high_top(self) -> int:
        return (1 << self.high_bits - 1) - 1

    @property
    def most_ratio(self) -> int:
        return 127 // self.low_top

    def highs_in(self, columns: int) -> int:
        return columns // self.bank * self.kept

    def high_words(self, width: int) -> int:
        """The words of high weights, for one row of a block."""
        return ceil_div(self.highs_in(width) * self.high_bits, 32)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SqMatrix(PackedMatrix):
    """weight = scale * (ratio * low, or high where the low code is 0). It is whole blocks wide.

    The planes hold the low codes, low + 2^(low_bits - 1). A group is a block.
    """

    sq: SqFormat
    ratios: np.ndarray  # uint8 [rows, blocks]: the low grid's step, in steps of the high one
    highs: np.ndarray  # uint32 [rows, blocks, words]: signed fields, in the order of their marks

    def __repr__(self) -> str:
        return f"SqMatrix({self.shape[0]}x{self.shape[1]}, {self.sq.name})"

    @property
    def tables(self) -> dict[str, Any]:
        return super().tables | {"ratios": self.ratios, "highs": self.highs}

    @property
    def layout(self) -> tuple[object, ...]:
        return *super().layout, self.sq

    def values(self) -> np.ndarray:
        """The integers of both parts, in steps of the high grid."""
        low = super().values() >> 1  # the bipolar value is 2 * low + 1
        order = _bit_order(self.shape[1])
        out = (low * self.ratios.repeat(self.width, 1)).take(order, 1)
        highs = _from_fields(self.highs, self.sq.highs_in(self.width), self.sq.high_bits)
        out[(low < -self.sq.low_top).take(order, 1)] = highs.ravel()
        return out.take(np.argsort(order), 1)

    def marks_match(self) -> bool:
        """Whether each bank marks as many weights as it keeps."""
        sq, words = self.sq, self.width // 32
        planes = self.words.reshape(*self.modes.shape, sq.low_bits, BLOCK_ROWS, words)
        for tile, own in enumerate(planes):
            marks = ~np.bitwise_or.reduce(own[:, :, : self.shape[0] - tile * BLOCK_ROWS], 1)
            # Bit j of a word's four bytes is columns 4j to 4j + 3, so this counts each four.
            counts = np.zeros((8, *marks.shape), np.uint32)
            for j, count in enumerate(counts):
                count[:] = (marks >> j & 0x01010101) * 0x01010101 >> 24
            by_word = counts.reshape(max(32 // sq.bank, 1), -1, marks.size).sum(1, np.uint32)
            by_bank = by_word[:, ::2] + by_word[:, 1::2] if sq.bank > 32 else by_word
            if (by_bank != sq.kept).any():
                return False
        return True


def pack_sq(
    levels: np.ndarray,
    is_high: np.ndarray,
    ratios: np.ndarray,
    scales: np.ndarray | None,
    sq: SqFormat,
) -> SqMatrix:
    """Packs an SQ matrix.

    `levels` [rows, columns] holds each weight's integer on its own grid, high or low.
    """
    rows, columns = levels.shape
    width, order = columns // ratios.shape[1], _bit_order(columns)
    codes = np.where(is_high, 0, levels.astype(np.int16) + sq.low_top + 1).astype(np.uint8)
    low = pack_codes(codes, bipolar(sq.low_bits), width)
    chosen = levels.take(order, 1)[is_high.take(order, 1)].reshape(rows, -1, sq.highs_in(width))
    highs = _to_fields(chosen, sq.high_bits)
    return SqMatrix(
        low.shape, width, low.modes, low.words, width, scales, sq=sq, ratios=ratios, highs=highs
    )


def _bit_order(columns: int) -> np.ndarray:
    """The column of each bit, word after word: the order in which a kernel meets the marks."""
    return (np.arange(0, columns, 32)[:, None] + _COLUMN_OF_BIT).ravel()


def _to_fields(values: np.ndarray, bits: int) -> np.ndarray:
    """Signed integers along the last axis to one run of bits, lowest first, in whole words."""
    count = values.shape[-1]
    words = np.zeros((*values.shape[:-1], ceil_div(count * bits, 32)), np.uint32)
    for index in range(count):
        word, shift = divmod(index * bits, 32)
        field = values[..., index].astype(np.uint32) & ((1 << bits) - 1)
        words[..., word] |= field << shift
        if shift + bits > 32:
            words[..., word + 1] |= field >> 32 - shift
    return words


def _from_fields(words: np.ndarray, count: int, bits: int) -> np.ndarray:
    first, shift = np.divmod(np.arange(count, dtype=np.uint32) * np.uint32(bits), np.uint32(32))
    fields = words[..., first] >> shift
    if 32 % bits:  # two shifts, as one of 32 is not defined
        fields |= words[..., np.minimum(first + 1, words.shape[-1] - 1)] << 1 << 31 - shift
    return (fields << 32 - bits).astype(np.int32) >> 32 - bits
