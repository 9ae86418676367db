"""One token's attention with its output projection, which only a large GPU runs as one task."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from devices import LARGE
from every_format import linear, norm, projection
from interpreter import InterpretedBackend
from matrices import relative_error
from running import NUMPY
from vkq.backends.base import CacheShape, Step
from vkq.backends.spirv import attention_output
from vkq.backends.vulkan.op_probes import OP_PROBES
from vkq.graph.builder import Builder

PAGES, HEAD = 18, 128
NEAR, FAR = [0, 1, 70, 300], [1100, 1101]  # the keys between are zeros


@pytest.fixture
def gpu():
    return InterpretedBackend(replace(LARGE, units=8))


def graph(width=128, mode="binary", gain=None, attention=(), between=None, **settings):
    rng, g = np.random.default_rng(0), Builder()
    layer = partial(linear, rng, mode="binary")
    x = g.embed(projection(rng, 8, width, "float16"), width) * 8.0
    for _ in g.layers(1):
        keys = x.columns(0, HEAD)
        attended = keys.concat(keys * -1.0).attend(keys, keys, HEAD, **dict(attention))
        output = projection(rng, width, 2 * HEAD, mode, **settings)
        scales = output.matrix.scales * (np.float32(gain) if gain else 1)
        x = x + attended.matmul(replace(output, matrix=replace(output.matrix, scales=scales)))
        h = between(x) if between else norm(rng, x)
        x = x + layer(layer(h, 128).activate("silu") * layer(h, 128), width)
    return g.graph(x * -1.0, 64 * PAGES)


def run(backend, model, positions, kv_bits=16):
    table, logits = np.arange(PAGES, dtype=np.int32)[None, ::-1].copy(), []
    with closing(backend.load(model, CacheShape(1, 64 * PAGES, PAGES, kv_bits))) as runner:
        for token, position in enumerate(positions):
            runner.forward(Step(np.int32([token]), np.int32([0]), np.int32([position]), table))
            logits += list(runner.logits([0]))
    return logits


@pytest.mark.parametrize(
    ("positions", "kv_bits", "settings"),
    [
        (NEAR, 16, {"width": 1152}),
        (NEAR, 16, {"mode": "ternary", "group": 64, "attention": {"window": 270, "cap": 3.0}}),
        (NEAR, 16, {"mode": "quaternary", "group": 16, "table": "float16 offsets"}),
        (FAR, 16, {"mode": "bipolar2", "rotate": True, "smoothing": True, "act_bits": 4}),
        (FAR, 8, {"attention": {"sinks": np.float32([-1, 6])}}),
    ],
)
def test_it_agrees_with_two_tasks_and_with_numpy(gpu, monkeypatch, positions, kv_bits, settings):
    model = graph(**settings)
    got = run(gpu, model, positions, kv_bits)
    assert "attention_output" in gpu.kernels
    assert max(map(relative_error, got, run(NUMPY, model, positions, kv_bits))) < 1e-2
    monkeypatch.setattr(attention_output, "_MAX_HEADS", 0)
    # The least difference can move a rounding, so only most agree closely.
    errors = [*map(relative_error, got, run(gpu, model, positions, kv_bits))]
    assert np.median(errors) < 1e-6


@pytest.mark.parametrize(
    ("gain", "is_finite"), [(1e-4, True), (1e5, True), (1e8, False), (np.nan, False)]
)
def test_a_sum_out_of_range_reaches_the_logits(gpu, gain, is_finite):
    (got,) = run(gpu, model := graph(gain=gain), [0])
    if is_finite:
        assert relative_error(got, run(NUMPY, model, [0])[0]) < 1e-2
    else:
        assert not np.isfinite(got).any()


@pytest.mark.parametrize(
    "settings",
    [{"between": lambda x: x * 0.5}, {"bias": True}, {"permutation": True}, {"mode": "bipolar4"}],
)
def test_other_layers_keep_two_tasks(gpu, settings):
    model = graph(**settings)
    assert relative_error(run(gpu, model, [0])[0], run(NUMPY, model, [0])[0]) < 1e-2
    assert "attention_output" not in gpu.kernels


def test_the_self_test_probes_it(gpu):
    assert OP_PROBES["attention with its output projection"](gpu)
    assert {"attention_output", "to_fixed_point"} <= gpu.kernels
