"""Decode far into a context, where attention is split, with either kind of cache."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from devices import LARGE, VENDOR_GPUS
from every_format import projection
from interpreter import InterpretedBackend
from matrices import relative_error
from running import NUMPY
from vkq.backends.base import CacheShape, Step
from vkq.graph.builder import Builder

PAGES, WIDTH, HEADS, SIZE = 19, 64, 4, 48
TABLE = np.arange(2 * PAGES, dtype=np.int32).reshape(PAGES, 2).T[:, ::-1].copy()
# Sequences and positions. Earlier keys and values are zeros, and these land in several splits.
STEPS = [
    ([0, 1], [3, 700]),
    ([0, 1], [639, 1087]),
    ([0, 1], [1100, 1088]),
    ([0, 0, 0], [1101, 1102, 1103]),  # as drafts are
    ([1, 0], [1089, 1104]),
]


def graph(size, **settings):
    rng, g = np.random.default_rng(0), Builder()
    layer = partial(projection, rng, mode="bipolar8", act_bits=16)
    x = g.embed(projection(rng, 16, WIDTH, "float16"), WIDTH) * 8.0
    for _ in g.layers(1):
        q, k, v = (x.matmul(layer(heads * size, WIDTH)) for heads in (HEADS, 1, 1))
        x = q.attend(k, v, size, **settings).matmul(layer(WIDTH, HEADS * size))
    return g.graph(x * -1.0, 64 * PAGES)


def run(backend, bits, size=SIZE, **settings):
    logits, token, shape = [], 0, CacheShape(2, 64 * PAGES, 2 * PAGES, bits)
    with closing(backend.load(graph(size, **settings), shape)) as runner:
        for sequences, positions in STEPS:
            tokens = np.arange(token, token := token + len(positions), dtype=np.int32)
            runner.forward(Step(tokens, np.int32(sequences), np.int32(positions), TABLE))
            logits += list(runner.logits(range(len(tokens))))
        return logits, backend is not NUMPY and runner.waves("body", 2, 1100)


@pytest.fixture(params=["dot", "matrix", "cuda"])
def backend(request, monkeypatch):
    if request.param != "cuda":
        return InterpretedBackend(replace(LARGE.up_to(request.param), units=8))
    cuda = request.getfixturevalue("cuda")
    monkeypatch.setattr(cuda.gpu, "processors", 4)
    return cuda


def test_both_caches_agree_with_the_reference_in_as_many_waves(backend):
    counts = []
    for bits in 16, 8:
        (got, waves), (wanted, _) = run(backend, bits), run(NUMPY, bits)
        assert max(map(relative_error, got, wanted)) < 2e-3
        assert any(task.kernel.endswith("combine") for wave in waves for task in wave)
        counts.append(len(waves))
    assert counts[0] == counts[1]


SINKS = np.linspace(-1, 6, HEADS, dtype=np.float32)


@pytest.mark.parametrize(
    ("caps", "bits", "size", "settings"),
    [
        (replace(LARGE, units=4), 8, 128, {"window": 470, "cap": 3.0}),
        (replace(VENDOR_GPUS["rdna3"], units=1), 16, 64, {"sinks": SINKS}),
        (None, 8, 128, {"sinks": SINKS}),
        (None, 16, 32, {"window": 470}),
    ],
)
def test_matrix_units_attend_as_the_reference_does(open_vulkan, caps, bits, size, settings):
    backend = InterpretedBackend(caps) if caps else open_vulkan("matrix")
    (got, _), (wanted, _) = (run(one, bits, size, **settings) for one in (backend, NUMPY))
    assert max(map(relative_error, got, wanted)) < 2e-3
    assert not caps or "attention_split" in backend.kernels
