"""Projections and small models that between them hold every format and every operation."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkq.graph.builder import Builder
from vkq.graph.ops import Rotary
from vkq.graph.passes.parallel_layers import side_by_side
from vkq.tools.random_weights import Recipe, random_matrix
from vkq.weights.dense import DenseMatrix
from vkq.weights.modes import bipolar
from vkq.weights.projection import Projection
from vkq.weights.sq import SqFormat
from vkq.weights.transform import InputTransform

VOCABULARY, CONTEXT = 301, 384


def projection(rng, rows, inputs, mode, group=None, table=None, bias=False, **transform):
    """`mode` is a recipe's name, an SQ format or a float type. Vectors are asked for with True."""
    if transform.get("smoothing") is True:
        transform["smoothing"] = rng.uniform(0.5, 2, inputs).astype(np.float32)
    if transform.get("permutation"):
        transform["permutation"] = rng.permutation(inputs)
    if mode in ("float32", "float16", "bfloat16"):
        data = rng.normal(0, inputs**-0.5, (rows, inputs)).astype(np.float32)
        stored = (data.view(np.uint32) >> 16).astype(np.uint16)
        matrix = DenseMatrix(stored if mode == "bfloat16" else data.astype(mode))
        transform["act_bits"] = 16
    elif isinstance(mode, SqFormat):
        matrix = random_matrix(rng, rows, inputs, Recipe((bipolar(mode.low_bits),), sq=mode))
    else:
        matrix = random_matrix(rng, rows, inputs, Recipe.named(mode, group))
        matrix = _with_table(rng, matrix, table)
        if not transform.get("rotate"):
            matrix = replace(matrix, shape=(rows, inputs))
            if matrix.group:
                groups = -(-inputs // matrix.group)
                matrix = replace(matrix, **{k: v[:, :groups] for k, v in matrix.tables.items()})
    biases = rng.normal(0, 0.3, rows).astype(np.float32) if bias else None
    return Projection("layer", matrix, InputTransform(**transform), biases)


def _with_table(rng, matrix, table):
    scales = matrix.scales
    if table == "row":
        return replace(matrix, group=0, scales=scales[:, :1].astype(np.float32))
    if table == "center":
        return replace(matrix, center=1.0)
    if table == "zero points":
        return replace(matrix, centers=rng.integers(-3, 4, scales.shape, np.int16))
    if table in ("float16 offsets", "float32 offsets"):
        scales, offsets = np.array([scales, scales * rng.normal(size=scales.shape)], table[:7])
        return replace(matrix, scales=scales, offsets=offsets)
    return matrix


def _format(inputs, mode, **settings):
    return partial(projection, inputs=inputs, mode=mode, **settings)


FORMATS = {
    "binary, 1-bit inputs": _format(576, "binary", act_bits=1, rotate=True),
    "BitNet": _format(700, "ternary", table="row", token_scale=True),
    "groups of 16": _format(345, "quaternary", group=16, table="float32 offsets", bias=True),
    "Q4_0": _format(192, "bipolar4", group=32, table="center"),
    "GPTQ": _format(256, "bipolar3", group=32, table="zero points", permutation=True),
    "8 bits": _format(128, "bipolar8", group=64, table="float16 offsets", smoothing=True),
    "mixed": _format(1280, "mixed", act_bits=4, token_scale=True, rotate=True),
    "mixed, float inputs": _format(190, "calibrated:5", act_bits=16, rotate=True),
    "SQ": _format(384, SqFormat(64, 9, 7, 3)),
    "SQ, static masks": _format(
        320, SqFormat(4, 1, 8, 2), act_bits=5, wide_blocks=2, permutation=True, rotate=True
    ),
    "bfloat16": _format(90, "bfloat16", bias=True),
}


def norm(rng, x, size=None, bias=False):
    size = size or x.width
    gain = rng.uniform(0.5, 1.5, size).astype(np.float32)
    return x.norm(gain, 1e-5, rng.normal(0, 0.3, size).astype(np.float32) if bias else None)


def linear(rng, x, rows, mode, **settings):
    return x.matmul(projection(rng, rows, x.width, mode, **settings))


def rotary(pairs, magnitude=1.0):
    return Rotary(100.0 ** -np.linspace(0, 1, pairs), magnitude)


def gated_model():
    """Fused low-bit layers, side by side, with a rotated embedding that is also the head."""
    rng, g, width, angles = np.random.default_rng(0), Builder(), 128, rotary(16)
    ternary = partial(linear, rng, mode="ternary", rotate=True)
    table = projection(rng, VOCABULARY, width, "bipolar4", 32, rotate=True)
    x = g.embed(table, width)
    for _ in g.layers(2):
        h = norm(rng, x)
        q, k, v = (ternary(h, rows) for rows in (128, 64, 64))
        x = x + ternary(q.rope(angles, 32).attend(k.rope(angles, 32), v, 32), width)
        h = norm(rng, x)
        x = x + ternary(ternary(h, 128).activate("silu") * ternary(h, 128), width)
    return side_by_side(g.graph(norm(rng, x).matmul(table), CONTEXT), range(2))


def irregular_model():
    """Floats and sizes that suit no tile, learned positions, LayerNorm, biases, head norms and a
    window. No two of its matrices can be stacked.
    """
    rng, g, width, angles = np.random.default_rng(1), Builder(), 70, rotary(12, 1.1)
    half = partial(linear, rng, mode="float16")
    x = g.embed(projection(rng, VOCABULARY, width, "float32"), width)
    x = x + g.embed_position(rng.normal(0, 0.1, (CONTEXT, width)).astype(np.float32))
    for _ in g.layers(1):
        h = norm(rng, x, bias=True)
        q, k = half(h, 72, bias=True), linear(rng, h, 24, "bfloat16", bias=True)
        q, k = (norm(rng, one, 24).rope(angles, 24) for one in (q, k))
        x = x + half(q.attend(k, half(h, 24, bias=True), 24, window=100), width, bias=True)
        h = norm(rng, x)
        h = half(half(h, 50).activate("relu2") * half(h, 50), 70).activate("gelu_tanh")
        x = x + half(h, width, bias=True)
    return g.graph(half(norm(rng, x), VOCABULARY), CONTEXT)
