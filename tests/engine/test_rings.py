"""Sliding layers keep a ring of pages, and no more."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from every_format import linear, projection, rotary
from matrices import relative_error
from running import IDS, NUMPY
from toy_backend import continuation, scramble, toy_engine
from vkq.api.context import default_context
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.dispatch.footprint import footprint
from vkq.engine import Engine
from vkq.graph.builder import Builder


def sliding_graph(window, context=32768):
    rng, g, angles = np.random.default_rng(0), Builder(), rotary(16)
    x = g.embed(projection(rng, 300, 64, "float16"), 64)
    for _ in g.layers(1):
        q, k, v = (linear(rng, x, rows, "float16") for rows in (64, 32, 32))
        x = (q.rope(angles, 32) * 8).attend(k.rope(angles, 32), v, 32, window=window)
    return g.graph(x * -1.0, context)


@pytest.fixture
def backend(request):
    get = request.getfixturevalue
    if request.param in ("numpy", "cuda"):
        return get("cuda") if request.param == "cuda" else NUMPY
    return get("open_vulkan")(request.param)


@pytest.mark.parametrize(
    ("backend", "bits"),
    [("numpy", 16), ("dot", 16), ("dot", 8), ("cuda", 16), ("cuda", 8)],
    indirect=["backend"],
)
def test_a_ring_and_its_copy_give_the_results_of_a_whole_cache(backend, bits):
    """The ring has one page, which a step of 32 rows and its windows fill."""
    whole, results = CacheShape(2, 192, 6, bits), []
    table = np.array([[5, 3, 1], [5, 3, 1]], np.int32)
    for one, shape in (backend, replace(whole, ring_rows=32)), (NUMPY, whole):
        with closing(one.load(sliding_graph(32), shape)) as runner:
            rows = []
            for start in *range(0, 160, 32), 160, 161:
                positions = np.arange(start, start + (32 if start < 160 else 1), dtype=np.int32)
                if start == 96 and shape.ring_rows:
                    runner.copy_rings(1, 0)
                sequences = np.full_like(positions, start < 96)
                runner.forward(Step(np.array(IDS)[positions], sequences, positions, table))
                rows += list(runner.logits(range(len(positions))))
            results.append(rows)
    assert max(map(relative_error, *results)) < (1e-2 if bits == 16 else 5e-2)


@pytest.mark.parametrize("backend", ["dot"], indirect=True)
def test_a_long_context_takes_no_more_cache_than_a_short_one(backend, monkeypatch):
    def cache_bytes(context):
        with closing(Engine(backend, sliding_graph(1024), context)) as engine:
            (buffers,) = engine.runner.device.lowering._caches.values()
            return sum(shard.size for shard in buffers.shards)

    assert cache_bytes(32000) == cache_bytes(2048) == 2048 * 4 * 32
    monkeypatch.setenv("VKQ_SWA_FULL", "1")
    assert cache_bytes(32000) == 32000 * 4 * 32


def test_the_estimate_and_the_default_context_count_only_the_ring():
    graph, angles = sliding_graph(1024), 4 * 32
    assert footprint(graph, CacheShape.for_engine(3, 8192, 16, 1024)).cache == (
        3 * 2048 * 4 * 32 + 8192 * angles
    )
    free = 4 * (2048 * 4 * 32 + 20480 * angles)
    assert default_context(graph, free, 1, 16, with_weights=False, ring_rows=1024) == 20480
    assert default_context(graph, free, 1, 16, with_weights=False) == 11264


@pytest.mark.parametrize(("shared", "cached"), [(290, 290), (200, 0)])
def test_a_prompt_resumes_only_where_its_window_is_still_held(shared, cached):
    with closing(toy_engine(1, window=40)) as engine:
        list(engine.generate(IDS[:300], Sampling(), 3))
        request = engine.request(prompt := [*IDS[:shared], 999], Sampling(), 3)
        assert list(engine.stream(request)) == continuation(scramble, prompt, 0, 3)
    assert request.cached == cached


def test_a_running_request_lends_its_prefix():
    with closing(toy_engine(2, window=40)) as engine:
        next(first := engine.generate(IDS[:300], Sampling(), 9))
        request = engine.request(prompt := [*IDS[:280], 999], Sampling(), 3)
        assert list(engine.stream(request)) == continuation(scramble, prompt, 0, 3)
        first.close()
    assert request.cached == 256
