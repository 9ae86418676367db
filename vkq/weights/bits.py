"""Codes to bit-plane words and back.

Column c of a run of 32 is bit `8 * (c % 4) + c // 4` of its word. In that order
`(word >> j) & 0x01010101` is the four bytes of columns 4j to 4j + 3, ready for an int8 dot product.
"""

import numpy as np

from vkq.weights.modes import TERNARY, Mode

_LOW_BITS = np.uint32(0x01010101)


def to_planes(codes: np.ndarray, mode: Mode) -> np.ndarray:
    """uint8 [blocks, rows, columns] to uint32 [blocks, planes, rows, columns / 32]."""
    blocks, rows, columns = codes.shape
    quads = np.ascontiguousarray(np.ascontiguousarray(codes).view("<u4").reshape(-1, 8).T)
    planes, bits = np.empty((mode.planes, quads.shape[1]), np.uint32), np.empty_like(quads)
    for p, plane in enumerate(planes):  # in few calls, as threads queue for the interpreter
        np.right_shift(quads, np.uint32(p), out=bits)
        bits &= _LOW_BITS
        bits <<= np.arange(8, dtype=np.uint32)[:, None]
        np.bitwise_or.reduce(bits, out=plane)
    if mode is TERNARY:  # codes 0, 1, 2 become a sign (set for +1) and a mask (set for non-zero)
        planes = np.stack([planes[1], ~planes[0]])
    return planes.reshape(mode.planes, blocks, rows, columns // 32).swapaxes(0, 1)


def from_planes(words: np.ndarray, mode: Mode) -> np.ndarray:
    """The inverse of `to_planes`."""
    blocks, _, rows, width = words.shape
    planes = list(words.swapaxes(0, 1).reshape(mode.planes, -1))
    if mode is TERNARY:
        sign, mask = planes
        planes = [~mask, sign & mask]
    quads = np.zeros((8, planes[0].size), np.uint32)
    for p, plane in enumerate(planes):
        for j, quad in enumerate(quads):
            quad |= ((plane >> np.uint32(j)) & _LOW_BITS) << np.uint32(p)
    return np.ascontiguousarray(quads.T).view(np.uint8).reshape(blocks, rows, width * 32)
