"""NaN and infinity survive every op, on every device, so that an overflow is always reported."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from every_format import linear, norm, projection, rotary
from op_cases import convolve, gated_delta, hadamard, mixture
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Step
from vkq.graph import functions, ops, reference
from vkq.graph.builder import Builder

NOT_FINITE = [np.nan, np.inf, -np.inf]
PAST_HALF = [7e4, -7e4]
PAST_SQUARES = [1e20]
WIDTH, CONTEXT = 64, 64
PROMPT, PLACE = 12, (10, 37)  # a fault is planted at this position and column


def on(tiers, *cases):
    """Each case on NumPy, on CUDA, and on the Vulkan tiers whose kernels for it differ."""
    return [(device, case) for case in cases for device in ("numpy", "cuda", *tiers.split())]


@pytest.fixture
def backend(request):
    if request.param == "numpy":
        return open_backend("numpy")
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    return request.getfixturevalue("open_vulkan")(request.param)


def attend(q, k, v, **settings):
    return q.attend(k, v, 32, **settings)


def attend_after_matmuls(rng, x, fault):
    """The fault is a key's bias, so that the matmul's own epilogue has to store it."""
    q, k, v = (projection(rng, WIDTH, WIDTH, "float16", bias=True) for _ in range(3))
    k.bias[PLACE[1]] = fault
    return attend(x.matmul(q), x.matmul(k), x.matmul(v))


def plant(x, fault):
    table = np.zeros((CONTEXT, WIDTH), np.float32)
    table[PLACE] = fault
    return x + x.builder.embed_position(table)


def delta_rule(rng, x, fault, planted):
    """The fault is in the `planted` input: a key, b or a."""
    inputs = [np.ones((CONTEXT, width), np.float32) for width in (96, 4, 4)]
    inputs[planted][PLACE[0], 20 if planted == 0 else 1] = fault
    tensors = map(x.builder.embed_position, inputs)
    return x + gated_delta(rng, *tensors, ops.DeltaHeads(1, 4, 16, 16))


# Each case plants a fault `f` before an op. Its faults are NOT_FINITE, and those listed.
CASES = {
    "silu": (lambda rng, x, f: plant(x, f).activate("silu"), []),
    "relu2": (lambda rng, x, f: plant(x, f).activate("relu2"), []),
    "gelu": (lambda rng, x, f: plant(x, f).activate("gelu_tanh"), []),
    "sigmoid": (lambda rng, x, f: plant(x, f).activate("sigmoid"), []),
    "hadamard": (lambda rng, x, f: hadamard(rng, norm(rng, plant(x, f)), 16), PAST_SQUARES),
    "convolution": (lambda rng, x, f: convolve(rng, plant(x, f), 3), []),
    "router": (lambda rng, x, f: mixture(rng, x, plant(x, f), 2, "float16", 32), []),
    "delta keys": (partial(delta_rule, planted=0), PAST_SQUARES),
    "delta b": (partial(delta_rule, planted=1), []),
    "delta a": (partial(delta_rule, planted=2), []),
    "soft cap": (lambda rng, x, f: plant(x, f).soft_cap(30), []),
    "arithmetic": (lambda rng, x, f: x - x * (plant(x, f) * 0.5), []),
    "slice": (lambda rng, x, f: x * plant(x, f).columns(PLACE[1], 1), []),
    "concat": (lambda rng, x, f: x.columns(0, 9).concat(plant(x, f).columns(9, WIDTH - 9)), []),
    "clamped gate": (lambda rng, x, f: plant(x, f).clamped_swiglu(x), []),
    "clamped up": (lambda rng, x, f: x.clamped_swiglu(plant(x, f)), []),
    "RMSNorm": (lambda rng, x, f: norm(rng, plant(x, f)), PAST_SQUARES),
    "LayerNorm": (lambda rng, x, f: norm(rng, plant(x, f), bias=True), PAST_SQUARES),
    "rope": (lambda rng, x, f: plant(x, f).rope(rotary(16), 32), []),
    "matmul": (lambda rng, x, f: linear(rng, norm(rng, plant(x, f)), 64, "binary"), PAST_SQUARES),
    "queries": (lambda rng, x, f: attend(plant(x, f), x, x), []),
    "keys": (lambda rng, x, f: attend(x, plant(x, f), x), PAST_HALF),
    "values": (lambda rng, x, f: attend(x, x, plant(x, f)), PAST_HALF),
    "capped queries": (lambda rng, x, f: attend(plant(x, f), x, x, cap=30.0), []),
    "head norms": (lambda rng, x, f: attend(x, norm(rng, plant(x, f), 32), x), PAST_SQUARES),
    "keys from a matmul": (attend_after_matmuls, PAST_HALF),
}


def graph_with(name, fault):
    rng, g = np.random.default_rng(0), Builder()
    x = g.embed(projection(rng, 8, WIDTH, "float16"), WIDTH)
    for _ in g.layers(1):
        x = CASES[name][0](rng, x, fault)
    return g.graph(x * -1.0, CONTEXT)


def finite_rows(backend, graph, kv_bits=16, goes_on=False, prompt=PROMPT):
    """Whether each row of a prompt is finite, and if it `goes_on`, that of one token more."""
    rows = []
    with closing(backend.load(graph, CacheShape(1, CONTEXT, 1, kv_bits))) as runner:
        steps = np.split(np.arange(prompt + 1, dtype=np.int32), [prompt])
        for positions in steps if goes_on else steps[:1]:
            runner.forward(
                Step(positions % 8, positions * 0, positions, np.zeros((1, 1), np.int32))
            )
            rows += list(runner.logits(range(len(positions))))
    return np.isfinite(rows).all(1)


def test_every_op_and_function_has_a_case():
    used = [op for name in CASES for op in graph_with(name, 0).body.ops]
    assert set(map(type, used)) == reference.MEANINGS.keys()
    names = {op.function for op in used if isinstance(op, ops.Unary | ops.Binary)}
    assert names == functions.UNARY.keys() | functions.BINARY.keys()


ATTENTION = ["queries", "keys", "values"]
PLAIN = [name for name in CASES if name not in ATTENTION]


@pytest.mark.parametrize(
    ("backend", "name"),
    on("portable", *PLAIN) + on("portable dot matrix", *ATTENTION),
    indirect=["backend"],
)
def test_a_fault_survives_each_op(backend, name):
    assert finite_rows(backend, graph_with(name, 1.0)).all()
    for fault in NOT_FINITE + CASES[name][1]:
        assert not finite_rows(backend, graph_with(name, fault))[PLACE[0]], fault


@pytest.mark.parametrize("name", ["delta keys", "delta b", "delta a"])
@pytest.mark.parametrize("backend", ["matrix", "cuda"], indirect=True)
def test_a_fault_survives_the_chunked_delta_rule(backend, name):
    assert finite_rows(backend, graph_with(name, 1.0), prompt=32).all()
    for fault in NOT_FINITE + CASES[name][1]:
        assert not finite_rows(backend, graph_with(name, fault), prompt=32)[PLACE[0] :].any(), fault


@pytest.mark.parametrize(
    ("backend", "kv_bits"), on("portable", 8) + on("portable dot matrix", 16), indirect=["backend"]
)
def test_a_fault_in_the_cache_reaches_every_later_token(backend, kv_bits):
    for name in "keys", "values":
        assert finite_rows(backend, graph_with(name, 6e4), kv_bits, goes_on=True).all()
        for fault in NOT_FINITE + PAST_HALF:
            later = finite_rows(backend, graph_with(name, fault), kv_bits, goes_on=True)[PLACE[0] :]
            assert not later.any(), (name, fault)


# One for each way of choosing the scale of activations.
ROUNDINGS = {
    "by block": partial(projection, mode="binary"),
    "by 32 columns": partial(projection, mode="bipolar4", group=32),
    "by token": partial(projection, mode="binary", token_scale=True),
    "rotated and clipped": partial(projection, mode="binary", rotate=True, act_bits=2),
}


@pytest.mark.parametrize(
    ("backend", "case"),
    on("portable dot", *((name, 1) for name in ROUNDINGS))
    + on("matrix", ("by block", 6), ("by block", 130), ("by 32 columns", 130)),
    indirect=["backend"],
    ids=str,
)
def test_a_fault_survives_the_rounding_of_activations(backend, case):
    (rounding, tokens), rng = case, np.random.default_rng(0)
    layer = ROUNDINGS[rounding](rng, 40, 256)
    for fault in NOT_FINITE * 3:
        x = rng.normal(size=(tokens, 256)).astype(np.float32)
        row = rng.integers(tokens)
        x[row, rng.integers(256)] = fault
        with np.errstate(invalid="ignore"):
            finite = np.isfinite(backend.project(x, layer))
        assert not finite[row].any(), fault
        assert np.delete(finite, row, 0).all()
