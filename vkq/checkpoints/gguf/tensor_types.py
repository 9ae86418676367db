"""The tensor types of GGUF, by the ids that files use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vkq.checkpoints.gguf import blocks, codebooks
from vkq.weights.format import Scales, Spare
from vkq.weights.modes import BINARY, QUATERNARY, TERNARY, Mode, bipolar


@dataclass(frozen=True)
class FloatType:
    name: str
    dtype: str

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * np.dtype(self.dtype).itemsize


class SubScale(NamedTuple):
    """The lower of two levels of scales: step * (so many stored bits) - zero."""

    bits: int = 0
    step: int = 1
    zero: int = 0


@dataclass(frozen=True)
class BlockType:
    """weight = scale / 2 ** shift * (code - zero) + offset."""

    name: str
    block_weights: int
    block_bytes: int
    fields: Callable[[np.ndarray], blocks.Fields]
    mode: Mode
    zero: float  # the code that stands for a weight of 0, before any offset
    group: int  # weights that share a scale; 0 where all do
    scales: Scales = Scales.HALF
    sub: SubScale = SubScale()
    offsets: bool = False
    shift: int = 0
    tail: int = 0  # bytes after the blocks, which start with that one scale
    base_3: bool = False
    pairs: tuple[int, int] = (0, 0)  # the bytes of a block that hold ternary codes as bit pairs
    # The rest is for tables: see `Format`.
    table: Callable[[], tuple[int, ...]] | None = None
    grid: Callable[[], np.ndarray] | None = None
    signed: bool = True
    index_bits: int = 0
    spare: Spare = Spare.NONE

    @property
    def center(self) -> float:
        """A mode's value is step * code - mode.zero, so code - zero is (value - center) / step."""
        return float(self.mode.step * self.zero - self.mode.zero)

    @property
    def table_codes(self) -> tuple[int, ...]:
        return tuple(value + int(self.zero) for value in self.table()) if self.table else ()

    def size(self, shape: tuple[int, ...]) -> int | None:
        """In bytes, or None if the shape is not whole blocks. With one scale, they cross rows."""
        if (shape[-1] if self.group else math.prod(shape)) % self.block_weights:
            return None
        return math.prod(shape) // self.block_weights * self.block_bytes + self.tail


TensorType = FloatType | BlockType

Q2_0_ID = 42  # stands for either of these, and nothing in the header says which
Q2_0_LAYOUTS = (
    BlockType("Q2_0", 64, 18, blocks.q2_0, TERNARY, zero=1, group=64, pairs=(2, 18)),
    BlockType("Q2_0", 128, 34, blocks.q2_0, TERNARY, zero=1, group=128, pairs=(2, 34)),
)
I2_S = BlockType("I2_S", 128, 32, blocks.i2_s, TERNARY, zero=1, group=0, tail=32, pairs=(0, 32))


def _k_type(
    name: str, size: int, mode: Mode, zero: int, group: int, sub: SubScale, **more: Any
) -> BlockType:
    fields, scales = getattr(blocks, name.lower()), Scales.TWO_LEVEL
    return BlockType(name, 256, size, fields, mode, zero, group, scales, sub, zero == 0, **more)


def _with_table(kind: BlockType, source: str) -> BlockType:
    return replace(kind, table=partial(codebooks.values, source))


def _vector_type(name: str, size: int, group: int, shift: int, **more: Any) -> BlockType:
    """Its sub-scales are odd numbers."""
    grid = partial(codebooks.grid, "IQ1_S" if name == "IQ1_M" else name)
    sub = SubScale(4, 2, -1)
    return _k_type(name, size, bipolar(8), 128, group, sub, shift=shift, grid=grid, **more)


def _fp4_type(name: str, weights: int, size: int, group: int, scales: Scales) -> BlockType:
    """Its table holds twice the values, which makes them integers."""
    fields = getattr(blocks, name.lower())
    return _with_table(
        BlockType(name, weights, size, fields, bipolar(5), 16, group, scales, shift=1), name
    )


MXFP4 = _fp4_type("MXFP4", 32, 17, group=32, scales=Scales.E8M0)
TYPES: dict[int, TensorType] = {
    0: FloatType("F32", "<f4"),
    1: FloatType("F16", "<f2"),
    2: BlockType("Q4_0", 32, 18, blocks.q4, bipolar(4), zero=8, group=32),
    3: BlockType("Q4_1", 32, 20, blocks.q4, bipolar(4), zero=0, group=32, offsets=True),
    6: BlockType("Q5_0", 32, 22, blocks.q5, bipolar(5), zero=16, group=32),
    7: BlockType("Q5_1", 32, 24, blocks.q5, bipolar(5), zero=0, group=32, offsets=True),
    8: BlockType("Q8_0", 32, 34, blocks.q8_0, bipolar(8), zero=128, group=32),
    10: _k_type("Q2_K", 84, QUATERNARY, zero=0, group=16, sub=SubScale(4)),
    11: _k_type("Q3_K", 110, bipolar(3), zero=4, group=16, sub=SubScale(8, zero=32)),
    12: _k_type("Q4_K", 144, bipolar(4), zero=0, group=32, sub=SubScale(8)),
    13: _k_type("Q5_K", 176, bipolar(5), zero=0, group=32, sub=SubScale(8)),
    14: _k_type("Q6_K", 210, bipolar(6), zero=32, group=16, sub=SubScale(8, zero=128)),
    16: _vector_type("IQ2_XXS", 66, group=32, shift=3, spare=Spare.SUB_SCALE),
    17: _vector_type("IQ2_XS", 74, group=16, shift=3, spare=Spare.INDEX),
    18: _vector_type("IQ3_XXS", 98, group=32, shift=2, spare=Spare.SUB_SCALE),
    19: _vector_type(
        "IQ1_S", 50, group=32, shift=3, signed=False, index_bits=3, spare=Spare.INDEX_IN_SUB_SCALE
    ),
    20: _with_table(BlockType("IQ4_NL", 32, 18, blocks.q4, bipolar(8), 128, group=32), "IQ4_NL"),
    21: _vector_type("IQ3_S", 110, group=32, shift=0, index_bits=1),
    22: _vector_type("IQ2_S", 82, group=16, shift=3, index_bits=2),
    23: _with_table(_k_type("IQ4_XS", 136, bipolar(8), 128, 32, SubScale(8, zero=32)), "IQ4_NL"),
    29: _vector_type("IQ1_M", 56, group=16, shift=3, signed=False, index_bits=4),
    30: FloatType("BF16", "<u2"),  # as in DenseMatrix, uint16 stands for bfloat16
    34: BlockType("TQ1_0", 256, 54, blocks.tq1_0, TERNARY, zero=1, group=128, base_3=True),
    35: BlockType("TQ2_0", 256, 66, blocks.tq2_0, TERNARY, zero=1, group=128, pairs=(0, 64)),
    36: I2_S,
    39: MXFP4,
    40: _fp4_type("NVFP4", 64, 36, group=16, scales=Scales.UE4M3),
    # -d and +d are half a step of 2d either side of zero.
    41: BlockType("Q1_0", 128, 18, blocks.q1_0, BINARY, zero=0.5, group=128, shift=-1),
    142: replace(Q2_0_LAYOUTS[1], name="PQ2_0"),
    143: BlockType("PTQ1_0", 128, 28, blocks.ptq1_0, TERNARY, zero=1, group=128, base_3=True),
}
