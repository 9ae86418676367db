"""The tensor types of GGUF, by the ids that files use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from vkq.checkpoints.gguf import blocks
from vkq.weights.modes import BINARY, QUATERNARY, TERNARY, Mode, bipolar


@dataclass(frozen=True)
class FloatType:
    name: str
    dtype: str

    def size(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class BlockType:
    name: str
    block_weights: int
    block_bytes: int
    unpack: Callable[[np.ndarray], blocks.Unpacked]
    mode: Mode
    zero: float  # the code that stands for a weight of 0, before any offset
    group: int  # weights that share a scale; 0 where all do
    tail: int = 0  # bytes after the blocks, which start with that one scale
    widened: bool = False
    pairs: tuple[int, int] = (0, 0)  # the bytes of a block that hold ternary codes as bit pairs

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
_Q8_0 = BlockType("Q8_0", 32, 34, blocks.q8_0, bipolar(8), zero=128, group=32)

EXACT_TYPES: dict[int, TensorType] = {
    0: FloatType("F32", "<f4"),
    1: FloatType("F16", "<f2"),
    2: BlockType("Q4_0", 32, 18, blocks.q4_0, bipolar(4), zero=8, group=32),
    3: BlockType("Q4_1", 32, 20, blocks.q4_1, bipolar(4), zero=0, group=32),
    6: BlockType("Q5_0", 32, 22, blocks.q5_0, bipolar(5), zero=16, group=32),
    7: BlockType("Q5_1", 32, 24, blocks.q5_1, bipolar(5), zero=0, group=32),
    8: _Q8_0,
    10: BlockType("Q2_K", 256, 84, blocks.q2_k, QUATERNARY, zero=0, group=16),
    11: BlockType("Q3_K", 256, 110, blocks.q3_k, bipolar(3), zero=4, group=16),
    12: BlockType("Q4_K", 256, 144, blocks.q4_k, bipolar(4), zero=0, group=32),
    13: BlockType("Q5_K", 256, 176, blocks.q5_k, bipolar(5), zero=0, group=32),
    14: BlockType("Q6_K", 256, 210, blocks.q6_k, bipolar(6), zero=32, group=16),
    30: FloatType("BF16", "<u2"),  # as in DenseMatrix, uint16 stands for bfloat16
    34: BlockType("TQ1_0", 256, 54, blocks.tq1_0, TERNARY, zero=1, group=128),
    35: BlockType("TQ2_0", 256, 66, blocks.tq2_0, TERNARY, zero=1, group=128, pairs=(0, 64)),
    36: I2_S,
    41: BlockType("Q1_0", 128, 18, blocks.q1_0, BINARY, zero=0.5, group=128),
    142: replace(Q2_0_LAYOUTS[1], name="PQ2_0"),
    143: BlockType("PTQ1_0", 128, 28, blocks.ptq1_0, TERNARY, zero=1, group=128),
}


def widened_type(type_id: int) -> BlockType | None:
    """A type whose levels are not evenly spaced: `gguf` decodes it, and it is rounded to Q8_0."""
    import gguf

    try:
        stored = gguf.GGMLQuantizationType(type_id)
        weights, size = gguf.GGML_QUANT_SIZES[stored]
        gguf.dequantize(np.zeros((1, size), np.uint8), stored)
    except (ValueError, NotImplementedError):
        return None

    def unpack(data: np.ndarray) -> blocks.Unpacked:
        wide = gguf.quantize(gguf.dequantize(data, stored), gguf.GGMLQuantizationType.Q8_0)
        return blocks.q8_0(wide.reshape(-1, _Q8_0.block_bytes))

    return BlockType(
        stored.name, weights, size, unpack, _Q8_0.mode, _Q8_0.zero, _Q8_0.group, widened=True
    )
