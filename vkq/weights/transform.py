"""What a projection does to its input before the matmul, and the NumPy reference for it."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library, like
from vkq.errors import InputError
from vkq.weights.modes import Mode, bipolar

FLOAT_ACTIVATIONS = 16
INT8 = Mode(-1, "int8", planes=8, levels=256, step=1, zero=128)  # a grid for activations alone

# With few levels, clipping beats covering the largest value. These are the scales, in units of
# the RMS, that minimize the squared error of a Gaussian on the bipolar grid of 1 to 4 bits.
GAUSSIAN_SCALES = {1: 0.7979, 2: 0.4978, 3: 0.2930, 4: 0.1676}

NO_DYNAMIC_MASKS = (
    "dynamic activation masks need special hardware, so only NumPy runs them: "
    "use --backend numpy, or quantize with --act-masks static"
)


@dataclass(frozen=True, eq=False)
class InputTransform:
    """The steps that prepare a matmul's input.

    In order: multiply by `smoothing`, gather by `permutation`, pad, rotate, quantize.
    """

    act_bits: int = 8
    rotate: bool = False  # a normalized Hadamard transform of each block's columns
    token_scale: bool = False  # one activation scale for a token, not one for each block
    smoothing: np.ndarray | None = None  # float32 [inputs]
    permutation: np.ndarray | None = None  # integers [inputs]: column c reads input permutation[c]
    counted: bool = False  # the two vectors count towards the true bits, as calibrated ones do
    # SQ-format keeps some activations at 8 bits, whatever `act_bits` is:
    wide_blocks: int = 0  # static: all those of the first so many blocks
    wide_in_block: int = 0  # dynamic: each token's largest so many in every block

    @property
    def counted_vectors(self) -> list[np.ndarray]:
        vectors = (self.smoothing, self.permutation) if self.counted else ()
        return [vector for vector in vectors if vector is not None]

    @property
    def is_narrow(self) -> bool:
        """Whether activations are narrow. Only then do SQ-format's two settings change anything."""
        return self.act_bits < 8

    def agrees_with(self, other: "InputTransform") -> bool:
        return all(np.array_equal(value, getattr(other, key)) for key, value in vars(self).items())

    def apply(self, x: Array, columns: int, width: int) -> Array:
        """The float32 [rows, columns] that a matrix with blocks of `width` columns multiplies."""
        if self.smoothing is not None:
            x = x * like(x, self.smoothing)
        if self.permutation is not None:
            x = arrays.take(x, self.permutation, 1)
        live = (np.arange(columns + -columns % width) < columns).reshape(-1, width)
        blocks = arrays.pad_columns(x, live.size).reshape(len(x), -1, width)
        if self.rotate:
            blocks = rotate(blocks)
        if self.act_bits != FLOAT_ACTIVATIONS:
            blocks = arrays.straight_through(self._rounded(arrays.constant(blocks), live), blocks)
        return blocks.reshape(len(x), -1)[:, :columns]

    def _rounded(self, blocks: Array, live: np.ndarray) -> Array:
        if self.is_narrow and self.wide_in_block:
            masked = _round_with_masks(arrays.to_numpy(blocks), self.act_bits, self.wide_in_block)
            return like(blocks, masked)
        out = _round_to_grid(blocks, live, self.act_bits, self.token_scale)
        if self.is_narrow and (wide := self.wide_blocks):
            out[:, :wide] = _round_to_grid(blocks[:, :wide], live[:wide], 8, by_token=False)
        return out


def check_act_bits(bits: int) -> None:
    if not isinstance(bits, int | np.integer) or bits not in (*range(1, 9), FLOAT_ACTIVATIONS):
        raise InputError(f"activation bits must be 1 to 8, or 16 for floats, not {bits!r}")


def activation_grid(bits: int) -> Mode:
    """The grid that activations of so many bits are rounded to.

    8-bit activations keep an exact zero. Narrower ones cannot spare a level for it.
    """
    return INT8 if bits == 8 else bipolar(bits)


def rotate(blocks: Array) -> Array:
    """The Hadamard transform of the last axis. It is its own inverse."""
    width = blocks.shape[-1]
    return (blocks.reshape(-1, width) @ like(blocks, _hadamard(width))).reshape(blocks.shape)


@cache
def _hadamard(size: int) -> np.ndarray:
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / np.sqrt(size)).astype(np.float32)


def _round_to_grid(blocks: Array, live: np.ndarray, bits: int, by_token: bool) -> Array:
    xp, axes = library(blocks), (1, 2) if by_token else (2,)
    scale = xp.amax(abs(blocks), axis=axes, keepdims=True) / activation_grid(bits).highest
    if bits in GAUSSIAN_SCALES:
        count = like(blocks, np.asarray(live[None].sum(axes, keepdims=True, dtype=np.float32)))
        rms = xp.sqrt(xp.square(blocks).sum(axis=axes, keepdims=True) / count)
        scale = xp.minimum(scale, GAUSSIAN_SCALES[bits] * rms)
    return _round_at(blocks, scale, bits)


def _round_with_masks(blocks: np.ndarray, bits: int, kept: int) -> np.ndarray:
    """With their tails cut off, the narrow values are about flat, so their grid clips none."""
    sizes = np.abs(blocks)
    ranked = np.sort(sizes, 2)
    largest, largest_narrow = ranked[..., -1:], ranked[..., -kept - 1, None]
    wide = _round_at(blocks, largest / np.float32(INT8.highest), 8)
    narrow = _round_at(blocks, largest_narrow / np.float32(1 << bits), bits)
    return np.asarray(np.where(sizes > largest_narrow, wide, narrow))


def _round_at(blocks: Array, scale: Array, bits: int) -> Array:
    xp, top = library(blocks), activation_grid(bits).highest
    steps = blocks / scale.clip(min=float(np.finfo(np.float32).tiny))
    values = xp.round(steps) if bits == 8 else (2 * xp.floor(steps / 2) + 1).clip(-top, top)
    return values * scale
