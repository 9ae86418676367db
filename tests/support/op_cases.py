"""A tiny graph for each op and each way of fusing. The "logits" are the case's own output."""

from contextlib import closing
from functools import cache

import numpy as np

from every_format import linear, norm, projection, rotary
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Step
from vkq.graph.builder import Builder
from vkq.graph.ops import DeltaHeads, Hadamard, Value

TOKENS, CONTEXT = 50, 128
CASES = {}


def case(width=70, tolerance=1e-5, on_matrix_units=None):
    """`tolerance` is the relative error of a row. A matmul may round its input to f16.

    `on_matrix_units` is for an op that has f16 operands only on a device with those.
    """

    def register(layer):
        CASES[layer.__name__] = layer, width, tolerance, on_matrix_units or tolerance
        return layer

    return register


def graph_of(name):
    (layer, width, *_), rng, g = CASES[name], np.random.default_rng(0), Builder()
    x = g.embed(projection(rng, TOKENS, width, "float16"), width)
    x = x + _by_position(rng, x, width)
    for _ in g.layers(1):
        x = layer(rng, x)
    return g.graph(x * -1.0, CONTEXT)


def outputs(backend, name):
    """Every row of a prompt, and of one token after it on another page."""
    table, rows = np.array([[1, 0]], np.int32), []
    with closing(backend.load(graph_of(name), CacheShape(1, CONTEXT, 2))) as runner:
        for start, stop in (0, 40), (40, 80), (80, 81):
            positions = np.arange(start, stop, dtype=np.int32)
            runner.forward(Step(positions * 7 % TOKENS, positions * 0, positions, table))
            rows += list(runner.logits(range(stop - start)))
    return rows


@cache
def expected(name):
    return outputs(open_backend("numpy"), name)


def _by_position(rng, x, width):
    return x.builder.embed_position(rng.normal(size=(CONTEXT, width)).astype(np.float32))


def _half(rng, x, rows, **settings):
    return linear(rng, x, rows, "float16", **settings)


@case()
def activations(rng, x):
    y = x.activate("silu") + x.activate("relu2") * 0.3 - x.activate("gelu_tanh") * 2
    return y + x.activate("sigmoid")


@case()
def soft_caps(rng, x):
    return x.soft_cap(1.5) + (x * 1e4).soft_cap(0.5)


@case()
def factors_by_position(rng, x):
    ones = x.builder.embed_position(np.ones((CONTEXT, 1), np.float32))
    return (x * _by_position(rng, x, 1) * ones) * _by_position(rng, x, x.width)


@case(width=1100)
def norms_of_rows(rng, x):
    return norm(rng, x + norm(rng, x + _by_position(rng, x, 1), bias=True))


@case(width=72)
def norms_of_heads(rng, x):
    return x + norm(rng, norm(rng, x, 24, bias=True), 8)


@case(width=72)
def ropes(rng, x):
    return x.rope(rotary(12, 1.2), 24).rope(rotary(5), 36)


@case()
def layers_side_by_side(rng, x):
    return x * 2 + (x.activate("relu2") - x)


@case(tolerance=2e-3)
def matmuls(rng, x):
    h = _half(rng, norm(rng, x), 45, bias=True).activate("gelu_tanh")
    return x + _half(rng, h, x.width, bias=True) * 0.25


@case(width=64, tolerance=2e-3)
def gates(rng, x):
    h = _half(rng, x, 64).activate("silu") * _half(rng, x, 64)
    return _half(rng, h, 64) * x.activate("gelu_tanh")


def _qkv(rng, x):
    return [_half(rng, x, rows) for rows in (64, 32, 32)]


@case(width=64, tolerance=5e-3)
def attention(rng, x):
    (q, k, v), angles = _qkv(rng, x), rotary(16)
    return q.rope(angles, 32).attend(k.rope(angles, 32), v, 32, scale=0.3, window=20, cap=3.0)


@case(width=64, tolerance=5e-3)
def attention_with_head_norms(rng, x):
    (q, k, v), angles = _qkv(rng, x), rotary(16)
    q, k = (norm(rng, one, 32).rope(angles, 32) for one in (q, k))
    return q.attend(k, v, 32)


@case(width=64, tolerance=5e-3)
def attention_with_norms_across_heads(rng, x):
    (q, k, v), angles = _qkv(rng, x), rotary(16)
    q, k = (norm(rng, one).rope(angles, 32) for one in (q, k))
    return q.attend(k, v, 32)


@case(width=64, tolerance=5e-3)
def attention_with_partial_rope(rng, x):
    (q, k, v), angles = _qkv(rng, x), rotary(12, 1.2)
    return q.rope(angles, 32).attend(k.rope(angles, 32), v, 32)


@case(width=160, tolerance=5e-3)
def attention_with_wide_heads(rng, x):
    return (x * 0.5).attend(x, x.activate("silu"), 160)


@case(width=64, tolerance=5e-3)
def attention_with_sinks(rng, x):
    keys = x.columns(24, 32)
    return x.attend(keys, keys.activate("silu"), 16, window=20, sinks=np.float32([4, -200, 0, 7]))


@case()
def concatenations(rng, x):
    return x.columns(3, 25).concat(_by_position(rng, x, 45))


@case()
def scaled_sums_and_clamped_gates(rng, x):
    return (x + norm(rng, (x * 6).clamped_swiglu(_by_position(rng, x, x.width) * 6))) * 0.3


def hadamard(rng, x, block, permute=False, inverse=False):
    signs = rng.choice([-1, 1], x.width).astype(np.float32)
    order = rng.permutation(x.width) if permute else None
    return x.builder.add(Hadamard((x.value,), Value(x.width), signs, block, order, inverse))


def convolve(rng, x, taps):
    return x.convolve(rng.normal(0, 0.5, (taps, x.width)).astype(np.float32))


def gated_delta(rng, qkv, b, a, heads):
    """Some heads forget within a few tokens, and some hardly at all."""
    rates = -np.geomspace(4, 0.01, heads.values, dtype=np.float32)
    bias = np.linspace(1, -5, heads.values, dtype=np.float32)
    return qkv.gated_delta(b, a, heads, rates, bias)


def delta_net(rng, x, heads, make_input):
    widths = heads.input_width, heads.values, heads.values, heads.values * heads.value_size
    qkv, b, a, gate = (make_input(rng, x, width) for width in widths)
    y = gated_delta(rng, convolve(rng, qkv, 4).activate("silu"), b, a, heads)
    return norm(rng, y, heads.value_size) * gate.activate("silu")


def delta_layer(rng, x, heads, make_input=_by_position):
    return x + delta_net(rng, x, heads, make_input)


@case(width=1024)
def hadamard_transforms(rng, x):
    y = hadamard(rng, norm(rng, x), 1024)
    return hadamard(rng, hadamard(rng, y, 16, permute=True), 512, inverse=True)


@case()
def short_convolutions(rng, x):
    return convolve(rng, x, 2) + convolve(rng, x * _by_position(rng, x, x.width), 3) * x


@case(width=192, tolerance=1e-4, on_matrix_units=1e-3)
def delta_rule(rng, x):
    return delta_layer(rng, x, DeltaHeads(2, 6, 16, 32))


@case(width=64, tolerance=2e-3)
def matmuls_of_one_input(rng, x):
    """Five are more than one kernel takes, and two of them need padding."""
    h = norm(rng, x)
    a, b, c, d, e = (_half(rng, h, rows, bias=rows == 45) for rows in (64, 45, 1, 64, 64))
    return (a.soft_cap(2) + _half(rng, b.soft_cap(2), 64)) * c.soft_cap(2) - (d - e)


@case(width=1024, tolerance=1e-4)
def rotated_matmuls(rng, x):
    """The second pair's rotation lies within a subgroup."""

    def pair(h, rows):
        a, b = (linear(rng, h, rows, "ternary", group=64, act_bits=16) for _ in range(2))
        return a - b

    h = pair(hadamard(rng, norm(rng, x), 1024), 256)
    return pair(hadamard(rng, h, 256, permute=True), 64)


@case(width=64, tolerance=3e-3)
def delta_rule_before_a_rotation(rng, x):
    """The rotation takes the value heads grouped by their key head, as Bonsai 2's does."""
    heads, order = DeltaHeads(2, 4, 16, 16, tiled=True), np.arange(64).reshape(4, 16)[[0, 2, 1, 3]]
    y = delta_net(rng, x, heads, _half)
    signs = rng.choice([-1, 1], 64).astype(np.float32)
    return x.builder.add(Hadamard((y.value,), Value(64), signs, 64, order.ravel()))


def mixture(rng, x, scores, used, mode, inner=96, bias=False, route=None, **settings):
    routing = scores.route(used, **route or {})

    def by_expert(h, rows, inputs):
        layer = projection(rng, scores.width * rows, inputs, mode, bias=bias, **settings)
        return routing.matmul(h, layer, shared_input=inputs == h.width)

    gate, up = (by_expert(x, inner, x.width) for _ in range(2))
    return routing.combine(by_expert(gate.activate("silu") * up, x.width, inner))


@case(width=64, tolerance=3e-3)
def experts(rng, x):
    """Every token chooses the first expert, and none the last."""
    scores = rng.normal(size=(CONTEXT, 5)).astype(np.float32) + np.float32([9, 0, 0, 0, -9])
    scores = x.builder.embed_position(scores) * 0.2
    return x + mixture(rng, norm(rng, x), scores, 3, "float16", 32, True, {"normalize": False})


@case(width=64, tolerance=3e-3)
def experts_beside_a_shared_one(rng, x):
    """The router ranks its experts in several groups, and many of them tie."""
    scores = x.builder.embed_position(rng.normal(0, 2, (CONTEXT, 70)).round().astype(np.float32))
    gate = _by_position(rng, x, 1).activate("sigmoid")
    return x + x.activate("relu2") * gate + mixture(rng, x, scores, 3, "float16", 32, True)


def low_bit_experts(inner=64, **settings):
    """Every token chooses the first expert, more than a tile of them, and none the last."""
    rng, g = np.random.default_rng(0), Builder()
    x = g.embed(projection(rng, TOKENS, 128, "float16"), 128)
    for _ in g.layers(1):
        scores = g.embed_position(rng.normal(size=(64, 7)).astype(np.float32))
        route = {"sigmoid_bias": np.float32([2, 0, 0, 0, 0, 0, -2]), "scale": rng.uniform(1, 2, 7)}
        x = mixture(rng, norm(rng, x), scores, 3, inner=inner, route=route, **settings)
    return g.graph(x * -1.0, 64)
