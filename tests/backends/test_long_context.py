"""Decode far into a context, where attention is split, with either kind of cache."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from devices import LARGE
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


def graph():
    rng, g = np.random.default_rng(0), Builder()
    layer = partial(projection, rng, mode="bipolar8", act_bits=16)
    x = g.embed(projection(rng, 16, WIDTH, "float16"), WIDTH) * 8.0
    for _ in g.layers(1):
        q, k, v = (x.matmul(layer(heads * SIZE, WIDTH)) for heads in (HEADS, 1, 1))
        x = q.attend(k, v, SIZE).matmul(layer(WIDTH, HEADS * SIZE))
    return g.graph(x * -1.0, 64 * PAGES)


def run(backend, bits):
    logits, token = [], 0
    with closing(backend.load(graph(), CacheShape(2, 64 * PAGES, 2 * PAGES, bits))) as runner:
        for sequences, positions in STEPS:
            tokens = np.arange(token, token := token + len(positions), dtype=np.int32)
            runner.forward(Step(tokens, np.int32(sequences), np.int32(positions), TABLE))
            logits += list(runner.logits(range(len(tokens))))
        return logits, backend is not NUMPY and runner.waves("body", 2, 1100)


@pytest.fixture(params=["spirv", "cuda"])
def backend(request, monkeypatch):
    if request.param == "spirv":
        return InterpretedBackend(replace(LARGE, units=8))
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
