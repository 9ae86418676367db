"""A matrix's format on a device: its codes, times its scales. Kernels are compiled for one."""

from dataclasses import dataclass
from enum import IntEnum

from vkq.weights.modes import MODES
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up

MIXED, FLOAT16, BFLOAT16 = 11, 12, 13  # modes that only a whole matrix has
SUPER_COLUMNS = 256  # that share the upper level of two-level scales


class Scales(IntEnum):
    NONE = 0
    HALF = 1
    FULL = 2
    TWO_LEVEL = 3  # an f16 for each super-block, times a small integer for each group
    E8M0 = 4  # a power of two
    UE4M3 = 5  # an unsigned 8-bit float


class Spare(IntEnum):
    """What a vector format keeps in bits that it would otherwise not use."""

    NONE = 0
    # Every eighth sign follows from the parity of the other seven, so its bit is free for:
    SUB_SCALE = 1
    INDEX = 2  # the ninth bit of that vector's index
    INDEX_IN_SUB_SCALE = 3  # a sub-scale's fourth bit is the top bit of its vectors' indices


@dataclass(frozen=True)
class Format:
    """Each field is a constant of the kernels, under the same name in capitals."""

    columns: int
    width: int
    group: int
    mode: int
    min_planes: int
    max_planes: int
    scales: Scales = Scales.NONE
    row_scale: bool = False
    offsets: bool = False  # with two levels, an offset is -(its f16 * its small integer)
    zero_points: bool = False  # the offsets are integers that the scale multiplies
    center: float = 0.0
    high_bits: int = 0  # of SQ-format, which keeps `span_highs` in each `span` columns of a row
    span: int = 32
    span_highs: int = 0
    all_bipolar: bool = False  # no block is ternary or quaternary
    scale_shift: int = 0  # stored scales are 2 ** scale_shift times too large
    # A group's small integer is sub_step * (its sub_bits stored bits) - sub_zero.
    sub_bits: int = 0
    sub_step: int = 1
    sub_zero: int = 0
    # With a code table, `code_planes` are stored, and the table gives the mode's code for each.
    code_planes: int = 0
    table: tuple[int, ...] = ()
    # With a vector table instead, the first planes hold a byte of an index for each `grid_columns`,
    # and a last one may hold signs. An entry is a byte for each column: 128 + its value.
    grid_columns: int = 0
    grid_entries: int = 0
    index_bits: int = 0  # past each index's byte. They follow the sub-scales.
    spare_bits: Spare = Spare.NONE

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def groups(self) -> int:
        return self.width // self.group

    @property
    def stored_planes(self) -> int:
        """The most planes that a block has in memory."""
        return self.code_planes or self.max_planes

    @property
    def zero_code(self) -> int | None:
        """The code of a weight of 0 before any offset, if the whole matrix has such a code."""
        if self.mode >= MIXED or self.zero_points or self.high_bits:
            return None
        code = (MODES[self.mode].zero + self.center) / MODES[self.mode].step
        return int(code) if code.is_integer() and 0 <= code < 256 else None

    @property
    def fits_halves(self) -> bool:
        """Whether a kernel may unpack the weights to f16: they have one mode, and narrow scales."""
        narrow = self.scales not in (Scales.NONE, Scales.FULL)
        return narrow and self.mode < MIXED and not self.high_bits

    @property
    def grid_bytes(self) -> int:
        return self.grid_entries * self.grid_columns

    @property
    def high_words(self) -> int:
        """The words of high weights in one row of a block."""
        return ceil_div(self.width // self.span * self.span_highs * self.high_bits, 32)

    @property
    def strip_bytes(self) -> int:
        """The bytes of one row of one plane of a block."""
        return 16 if self.mode in (FLOAT16, BFLOAT16) else self.width // 8

    @property
    def scale_halves(self) -> int:
        """The 16-bit units of scales in one row of a block, or with `row_scale` in one row."""
        if self.scales <= Scales.FULL:
            return self.scales * (1 if self.row_scale else self.groups)
        bits = 8 * self.groups
        if self.scales == Scales.TWO_LEVEL:
            subs = 0 if self.spare_bits == Spare.SUB_SCALE else self.groups * (1 + self.offsets)
            bits = subs * self.sub_bits + self.width // (self.grid_columns or 1) * self.index_bits
        return 1 if bits == 16 else round_up(bits, 32) // 16

    def table_bytes(self) -> dict[str, int]:
        """What each tile has besides its planes. Kernels find the first two by their order."""
        scales = 2 * self.scale_halves * (1 if self.row_scale else self.blocks)
        offsets = scales * self.offsets
        if self.scales == Scales.TWO_LEVEL:  # the upper level of both takes the offsets' place
            offsets = 2 * (1 + self.offsets) * (self.columns // SUPER_COLUMNS)
        strips = self.blocks * (self.high_bits > 0)
        by_row = {"highs": 4 * self.high_words * strips, "ratios": strips}
        by_row |= {"scales": scales, "offsets": offsets}
        sizes = {name: BLOCK_ROWS * size for name, size in by_row.items()}
        sizes["map"] = 4 * self.blocks * (self.mode == MIXED)
        return {name: size for name, size in sizes.items() if size}

    def tile_bytes(self) -> int:
        """The bytes of 32 rows, if every block has the widest mode."""
        planes = BLOCK_ROWS * self.blocks * self.stored_planes * self.strip_bytes
        return planes + sum(self.table_bytes().values())

    def constants(self) -> dict[str, int | float]:
        """A code table goes as the truth table of each of its bits, two to a constant."""
        fields = {name: value for name, value in vars(self).items() if name != "table"}
        fields["scale_halves"] = self.scale_halves
        truths = [sum((c >> bit & 1) << i for i, c in enumerate(self.table)) for bit in range(8)]
        fields |= {f"truth_{i}": truths[2 * i] | truths[2 * i + 1] << 16 for i in range(4)}
        return {name.upper(): value + 0 for name, value in fields.items()}
