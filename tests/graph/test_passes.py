"""What simplify and fuse rewrite, and what they must leave. test_ops.py runs the fused kernels."""

import numpy as np
import pytest

import op_cases
from every_format import linear, norm, projection, rotary
from vkq.graph import reference
from vkq.graph.builder import Builder
from vkq.graph.fused import FusedMatmul, RopeAndStore
from vkq.graph.passes.fuse import fuse
from vkq.graph.passes.simplify import simplify
from vkq.quantize.calibrate.device import Device

WIDTH, CONTEXT = 64, 16


def graph_of(layer):
    rng, g = np.random.default_rng(0), Builder()
    x = g.embed(projection(rng, 10, WIDTH, "float32"), WIDTH)
    for _ in g.layers(1):
        x = layer(rng, x)
    return g.graph(x * -1.0, CONTEXT)


def names(graph):
    """The layer's ops. A fused matmul is its norm, its number of matrices and its epilogue."""

    def name(op):
        if not isinstance(op, FusedMatmul):
            return type(op).__name__
        epilogue = op.epilogue
        last = epilogue.part if isinstance(epilogue, RopeAndStore) else type(epilogue).__name__
        return f"{'norm ' if op.norm else ''}{len(op.projections)} {last}"

    return [name(op) for op in graph.layers[0].ops]


def output(graph, tokens):
    x = np.random.default_rng(1).normal(size=(tokens, WIDTH)).astype(np.float32)
    return reference.run(graph.layers[0], Device().context(tokens), x)


def dense(rng, x, rows=WIDTH):
    return linear(rng, x, rows, "float16")


def llama(rng, x, v_mode="float16", up_mode="float16"):
    h, angles = norm(rng, x), rotary(16)
    q, k, v = dense(rng, h), dense(rng, h, 32), linear(rng, h, 32, v_mode)
    x = x + dense(rng, q.rope(angles, 32).attend(k.rope(angles, 32), v, 32))
    h = norm(rng, x)
    return x + dense(rng, dense(rng, h).activate("silu") * linear(rng, h, WIDTH, up_mode))


def test_a_llama_layer_is_five_ops():
    assert names(fuse(graph_of(llama))) == [
        "norm 3 qkv",
        "Attention",
        "1 AddResidual",
        "norm 2 GatePair",
        "1 AddResidual",
    ]


def test_matrices_of_different_formats_do_not_stack():
    graph = graph_of(lambda rng, x: llama(rng, x, v_mode="ternary", up_mode="binary"))
    assert sorted(names(fuse(graph))) == sorted(
        [
            *("norm 2 qk", "norm 1 v", "Attention", "1 AddResidual"),
            *("norm 1 Store", "norm 1 Gate", "1 AddResidual"),
        ]
    )


def test_a_device_with_no_fused_kernel_gets_the_graph_as_written():
    graph = graph_of(llama)
    assert fuse(graph, supports=lambda op: False).body.ops == graph.body.ops


def test_a_refused_pattern_gives_way_to_the_next_best():
    graph = fuse(graph_of(llama), lambda op: len(getattr(op, "projections", ())) == 1)
    assert {"norm 1 q", "norm 1 k", "norm 1 v", "norm 1 Gate"} <= set(names(graph))


def read_twice(rng, x):
    h = dense(rng, x)
    return (x + h) * h


def norm_read_by_an_add(rng, x):
    h = norm(rng, x)
    return dense(rng, h) + h


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (read_twice, ["1 Store", "Binary", "Binary"]),
        (norm_read_by_an_add, ["Norm", "1 AddResidual"]),
        (lambda rng, x: dense(rng, norm(rng, x, 16)), ["Norm", "1 Store"]),
        (lambda rng, x: dense(rng, x).soft_cap(3), ["1 Store", "Unary"]),
        (lambda rng, x: x - dense(rng, x), ["1 Store", "Binary"]),
        (lambda rng, x: x + dense(rng, x, 1), ["1 Store", "Binary"]),
    ],
    ids=["read twice", "shared norm", "norm of heads", "soft cap", "subtract", "broadcast"],
)
def test_what_no_kernel_can_take_in_stays(layer, expected):
    assert names(fuse(graph_of(layer))) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "float16", "bias": True},
        {"mode": "ternary", "rotate": True, "smoothing": True},
        {"mode": "bipolar4", "permutation": True, "bias": True, "act_bits": 4},
    ],
    ids=lambda settings: settings["mode"],
)
def test_a_factor_folds_into_the_matmul_before_it(settings):
    graph = graph_of(lambda rng, x: x + linear(rng, x, WIDTH, **settings) * 0.25)
    simple = simplify(graph, CONTEXT)
    assert names(simple) == ["Matmul", "Binary"]
    np.testing.assert_allclose(output(simple, 5), output(graph, 5), atol=1e-5)


def scaled_and_plain(rng, x):
    h = dense(rng, x)
    return h * 2 + h


@pytest.mark.parametrize(
    "layer",
    [scaled_and_plain, lambda rng, x: dense(rng, x) * -2, lambda rng, x: dense(rng, x).soft_cap(2)],
    ids=["read twice", "negative", "soft cap"],
)
def test_other_factors_stay(layer):
    graph = graph_of(layer)
    assert simplify(graph, CONTEXT).layers[0].ops == graph.layers[0].ops


@pytest.mark.parametrize(("context", "ops"), [(8, 1), (9, 5)])
def test_factors_by_position_go_only_where_the_context_keeps_them_at_one(context, ops):
    factors = np.where(np.arange(CONTEXT) < 8, 1, 3).astype(np.float32)[:, None]

    def layer(rng, x):
        by_position = x.builder.embed_position
        return (x * by_position(factors) * by_position(factors)).activate("silu")

    graph = graph_of(layer)
    simple = simplify(graph, context)
    assert len(names(simple)) == ops
    np.testing.assert_array_equal(output(simple, context), output(graph, context))


def fused_layer(name):
    return fuse(simplify(op_cases.graph_of(name), op_cases.CONTEXT)).layers[0]


def test_matmuls_of_one_input_are_stacked_in_fours():
    matmuls = fused_layer("matmuls_of_one_input").find(FusedMatmul)
    assert [len(op.projections) for op in matmuls] == [4, 1, 1]


def test_matmuls_take_in_a_rotation_and_its_norm():
    layer = fused_layer("rotated_matmuls")
    assert [type(op).__name__ for op in layer.ops] == ["FusedMatmul", "Part", "Part", "Binary"] * 2
    assert [op.rotated_blocks for op in layer.find(FusedMatmul)] == [8, 2]


def test_value_heads_move_so_that_a_rotation_gathers_nothing():
    *_, delta, rotation = fused_layer("delta_rule_before_a_rotation").ops
    assert not delta.heads.tiled and rotation.order is None


def test_a_shared_expert_joins_the_sum_of_the_others():
    assert len(fused_layer("experts_beside_a_shared_one").ops[-1].inputs) == 5
