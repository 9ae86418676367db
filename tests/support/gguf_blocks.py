"""Tensors in each GGUF type, with the weights that they stand for.

The `gguf` package is the oracle wherever it can decode. The other types are laid out here one
element at a time, from the published descriptions.
"""

from typing import NamedTuple

import gguf
import numpy as np

# `gguf` decodes these but cannot write them. Any bytes are valid, but for the f16 at these places.
HALVES_AT = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ1_S"], (0,)),
    **dict.fromkeys(["IQ2_S", "IQ2_XS", "IQ2_XXS"], (0,)),
    "IQ1_M": (48,),  # in the top four bits of four halves
    "NVFP4": (),
}


def _ptq1_0_place(e):
    first, byte, stride = (0, 0, 16) if e < 80 else (80, 16, 8) if e < 120 else (120, 24, 2)
    return byte + (e - first) % stride, 3 ** (4 - (e - first) // stride)


# Type id, weights in a block, and for element e its byte and what its code is multiplied by there.
LAID_OUT = {
    "Q1_0": (41, 128, lambda e: (e // 8, 2 ** (e % 8))),
    "Q2_0": (42, 64, lambda e: (e // 4, 4 ** (e % 4))),
    "Q2_0/128": (42, 128, lambda e: (e // 4, 4 ** (e % 4))),
    "PQ2_0": (142, 128, lambda e: (e // 4, 4 ** (e % 4))),
    "PTQ1_0": (143, 128, _ptq1_0_place),
    "I2_S": (36, 128, lambda e: (e % 32, 4 ** (3 - e // 32))),
}


class Stored(NamedTuple):
    type_id: int
    data: np.ndarray  # bytes
    weights: np.ndarray  # float32


def encode(weights, kind) -> Stored:
    """The weights in that type; or where nothing here writes it, random ones of the same size."""
    weights = np.ascontiguousarray(weights, np.float32)
    if kind in LAID_OUT:
        return _rounded(weights, kind)
    known = gguf.GGMLQuantizationType[kind]
    data = _random(weights, known) if kind in HALVES_AT else gguf.quantize(weights, known)
    return Stored(known, data.view(np.uint8).ravel(), gguf.dequantize(data, known))


def lay_out(values, scales, kind) -> Stored:
    """Integers [N, K], and a scale for each block or for all."""
    type_id, size, place = LAID_OUT[kind]
    blocks = values.reshape(-1, size).astype(int)
    codes = (blocks + 1) // 2 if kind == "Q1_0" else blocks + 1
    body = np.zeros((len(blocks), max(place(e)[0] for e in range(size)) + 1), int)
    for e in range(size):
        byte, worth = place(e)
        body[:, byte] += codes[:, e] * worth
    scales = np.broadcast_to(scales, len(blocks)).astype("<f4" if kind == "I2_S" else "<f2")
    scale_bytes = scales.view(np.uint8).reshape(len(blocks), -1)
    if kind == "I2_S":
        data = np.concatenate([body.ravel(), scale_bytes[0], np.zeros(28)])
    elif kind == "PTQ1_0":
        data = np.hstack([-(-256 * body // 243), scale_bytes])
    else:
        data = np.hstack([scale_bytes, body])
    weights = (blocks * scales[:, None]).astype(np.float32).reshape(values.shape)
    return Stored(type_id, data.astype(np.uint8).ravel(), weights)


def _rounded(weights, kind):
    blocks = weights.reshape(-1, LAID_OUT[kind][1])
    scales = np.abs(blocks).mean(None if kind == "I2_S" else 1, keepdims=True)
    values = np.where(blocks < 0, -1, 1) if kind == "Q1_0" else np.rint(blocks / scales).clip(-1, 1)
    return lay_out(values.reshape(weights.shape), scales.ravel(), kind)


def _random(weights, kind):
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(weights.ravel()[:4].view(np.uint32))
    blocks = random.integers(0, 256, (weights.size // size, block_bytes), np.uint8)
    halves = {at: random.uniform(0.5, 1.5, (len(blocks), 1)) for at in HALVES_AT[kind.name]}

    def with_gain(gain):
        for at, half in halves.items():
            stored = (gain * half).astype("<f2").view(np.uint8)
            if kind.name == "IQ1_M":
                nibbles = np.stack([stored << 4, stored & 0xF0], 2).reshape(-1, 4)
                blocks[:, at + 1 :: 2] = blocks[:, at + 1 :: 2] & 15 | nibbles
            else:
                blocks[:, at : at + 2] = stored
        return blocks.reshape(len(weights), -1)

    if not halves:  # NVFP4's scales are bytes: these are small, and some are subnormal
        blocks[:, :4] &= 15
        return with_gain(1)
    unit = np.square(gguf.dequantize(with_gain(1), kind)).mean() ** 0.5
    return with_gain(weights.std() / unit)


# The mode, and the bits of a weight on a device, with its share of the scales.
EXACT = {
    "Q1_0": ("binary", 1.125),
    "Q2_0": ("ternary", 2.25),
    "Q2_0/128": ("ternary", 2.125),
    "PQ2_0": ("ternary", 2.125),
    "PTQ1_0": ("ternary", 2.125),
    "TQ1_0": ("ternary", 2.125),
    "TQ2_0": ("ternary", 2.125),
    "I2_S": ("ternary", 2 + 32 / 512),
    "Q4_0": ("bipolar4", 4.5),
    "Q4_1": ("bipolar4", 5),
    "Q5_0": ("bipolar5", 5.5),
    "Q5_1": ("bipolar5", 6),
    "Q8_0": ("bipolar8", 8.5),
    "Q2_K": ("quaternary", 2.625),
    "Q3_K": ("bipolar3", 3.5625),
    "Q4_K": ("bipolar4", 4.625),
    "Q5_K": ("bipolar5", 5.625),
    "Q6_K": ("bipolar6", 6.5625),
    "IQ4_NL": ("bipolar8", 4.5),
    "IQ4_XS": ("bipolar8", 4.3125),
    "MXFP4": ("bipolar5", 4.25),
    "NVFP4": ("bipolar5", 4.5),
    "IQ3_S": ("bipolar8", 3.5625),
    "IQ3_XXS": ("bipolar8", 3.0625),
    "IQ2_S": ("bipolar8", 2.5625),
    "IQ2_XS": ("bipolar8", 2.3125),
    "IQ2_XXS": ("bipolar8", 2.0625),
    "IQ1_M": ("bipolar8", 1.8125),
    "IQ1_S": ("bipolar8", 1.5625),
}

FLOATS = ["F32", "F16", "BF16"]
