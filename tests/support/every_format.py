"""Projections and small models that between them hold every format and every operation."""

from dataclasses import replace
from functools import partial

import numpy as np

from vkq.graph.builder import Builder
from vkq.graph.ops import CacheLayer, Norm, Rope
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


def _norm(rng, width, bias=False):
    gain = rng.uniform(0.5, 1.5, width).astype(np.float32)
    return Norm(gain, 1e-5, rng.normal(0, 0.3, width).astype(np.float32) if bias else None)


def _attention(graph, rng, x, layer, modes, **settings):
    widths = [layer.heads * layer.head_size] + 2 * [layer.kv_heads * layer.head_size]
    q, k, v = (
        projection(rng, n, x.width, m, **settings) for n, m in zip(widths, modes, strict=True)
    )
    mixed = graph.attention(x, q, k, v, _norm(rng, x.width, settings.get("bias", False)), layer)
    return graph.linear(mixed, projection(rng, x.width, mixed.width, modes[0], **settings), add=x)


def gated_model():
    """Fused low-bit layers, side by side, with a rotated embedding that is also the head."""
    rng, graph, width = np.random.default_rng(0), Builder(), 128
    rope = Rope(100.0 ** -np.linspace(0, 1, 16))
    table = projection(rng, VOCABULARY, width, "bipolar4", 32, rotate=True)
    x = graph.embed(table, width)
    for _ in range(2):
        x = _attention(graph, rng, x, CacheLayer(4, 2, 32, rope), ["ternary"] * 3, rotate=True)
        gate, up = (projection(rng, 128, width, "ternary", rotate=True) for _ in range(2))
        inner = graph.gated(x, gate, up, _norm(rng, width), "silu")
        x = graph.linear(inner, projection(rng, width, 128, "ternary", rotate=True), add=x)
    return side_by_side(graph.finish(x, table, _norm(rng, width), CONTEXT), range(2))


def irregular_model():
    """Floats and sizes that suit no tile, learned positions, LayerNorm, biases, head norms, a
    window and an 8-bit cache. Nothing in it fuses.
    """
    rng, graph, width = np.random.default_rng(1), Builder(), 70
    norms, rope = (_norm(rng, 24), _norm(rng, 24)), Rope(100.0 ** -np.linspace(0, 1, 12), 1.1)
    positions = rng.normal(0, 0.1, (CONTEXT, width)).astype(np.float32)
    x = graph.embed(projection(rng, VOCABULARY, width, "float32"), width, positions)
    layer = CacheLayer(3, 1, 24, rope, window=100, head_norms=norms, bits=8)
    x = _attention(graph, rng, x, layer, ["float16", "bfloat16", "float16"], bias=True)
    gate, up = (projection(rng, 50, width, "float16") for _ in range(2))
    inner = graph.gated(x, gate, up, _norm(rng, width), "relu2")
    inner = graph.activated(inner, projection(rng, 70, 50, "float16"), None, "gelu_tanh")
    x = graph.linear(inner, projection(rng, width, 70, "float16", bias=True), add=x)
    head = projection(rng, VOCABULARY, width, "float16")
    return graph.finish(x, head, _norm(rng, width), CONTEXT)
