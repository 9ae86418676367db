"""Slots of recurrent state on each device: runs, snapshots, and the steps that a sampler starts."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from every_format import linear, projection
from matrices import relative_error
from op_cases import convolve, delta_layer
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Sampling, StateSlots, Step
from vkq.errors import DeviceMemoryError
from vkq.graph import reference
from vkq.graph.builder import Builder
from vkq.graph.ops import DeltaHeads
from vkq.weights.float_cache import FloatCache

TOKENS, WIDTH = 64, 256
SHAPE = CacheShape(sequences=3, context=128, pages=6, extra_states=7)
TABLE = np.arange(6, dtype=np.int32).reshape(3, 2)
TEXTS = np.random.default_rng(0).integers(TOKENS, size=(3, 100)).tolist()
HEADS = {"published size": DeltaHeads(1, 2, 128, 128), "tiled": DeltaHeads(2, 16, 48, 16, True)}


@cache
def graph_of(heads):
    """Every input of the ops depends on the token, so a state from another text shows."""
    rng, g = np.random.default_rng(0), Builder()

    def by_token(rng, x, width):
        return g.embed(projection(rng, TOKENS, width, "float32"), width) * width**0.5

    x = by_token(rng, None, WIDTH)
    for _ in g.layers(1):
        x = convolve(rng, delta_layer(rng, x, HEADS[heads], by_token), 3)
    return g.graph(linear(rng, x, TOKENS, "float16"), SHAPE.context)


def alone(graph, tokens):
    """The last token's logits, with no slots at all."""
    context = reference.Context(np.array(tokens), np.arange(len(tokens)), FloatCache(0))
    return reference.run(graph.head, context, reference.run(graph.body, context))[-1]


def forward(runner, graph, runs):
    """Each run is a sequence, a text, where it begins in that, and its slots. Returns last rows."""
    rows = [(text[at], n, at) for n, text, start, _ in runs for at in range(start, len(text))]
    states = {n: StateSlots(*slots) for n, _, _, slots in runs}
    runner.forward(Step(*np.array(rows, np.int32).T, TABLE, states))
    last = (np.cumsum([len(text) - start for _, text, start, _ in runs]) - 1).tolist()
    for logits, (_, text, _, _) in zip(runner.logits(last), runs, strict=True):
        assert relative_error(logits, alone(graph, text)) < 5e-3
    return last


@pytest.fixture
def backend(request):
    if request.param in ("numpy", "cuda"):
        return request.getfixturevalue("cuda") if request.param == "cuda" else open_backend("numpy")
    return request.getfixturevalue("open_vulkan")(request.param)


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("backend", ["numpy", "portable", "dot", "matrix", "cuda"], indirect=True)
def test_each_run_reads_and_writes_the_slots_that_it_is_given(backend, heads):
    graph, (a, b, c) = graph_of(heads), TEXTS
    with closing(backend.load(graph, SHAPE)) as runner:
        # Runs of several lengths, two with snapshots. Position 0 ignores its source.
        runs = [(2, a[:21], 0, (0, 0, 0, 1, 18)), (0, b[:1], 0, (0, 2, 0))]
        forward(runner, graph, [*runs, (1, c[:2], 0, (0, 3, 0, 4, 1))])
        # Another sequence branches from a snapshot. A step leaves its source as it was.
        runs = [(0, b[:7], 1, (2, 5, 0)), (1, a[:18] + c[:2], 18, (1, 6, 0))]
        for _ in range(2):
            forward(runner, graph, [*runs, (2, c[:1] + a[:8], 1, (4, 7, 0))])
        texts = [a[:22], b[:8], c[:3]]
        plans = [(0, 8, 0), (5, 9, 5), (3, 2, 3, 7, 3)]
        runs = [(n, texts[n], len(texts[n]) - 1, plans[n]) for n in range(3)]
        # On a GPU, one of the models has its steps cut in two, as under a mask.
        cut = [lambda: [None] * 3] if heads == "tiled" and backend.name != "numpy" else []
        for tokens in runner.generate(forward(runner, graph, runs), [Sampling()] * 3, 4, *cut):
            for text, token in zip(texts, tokens, strict=True):
                logits = alone(graph, text)
                assert logits[token] > logits.max() - 0.02
                text.append(token)
        # After three more steps, the spare slot has the newest state and the target the one before.
        runs = [(0, texts[0] + a[:9], len(texts[0]) - 1, (0, 1, 0))]
        runs += [(1, texts[1][:-2] + a[:9], len(texts[1]) - 2, (9, 4, 0))]
        forward(runner, graph, [*runs, (2, c[:5], 3, (7, 6, 0))])
        # Runs of several chunks, with snapshots at the end of one, within one, and after the last.
        runs = [(0, a[:35], 0, (0, 0, 0, 1, 16)), (1, b[:3], 0, (0, 2, 0, 3, 3))]
        forward(runner, graph, [*runs, (2, c[:26], 0, (0, 4, 0, 5, 7))])
        runs = [(0, a[:16] + b[:9], 16, (1, 6, 0)), (1, b[:12], 3, (3, 7, 0))]
        forward(runner, graph, [*runs, (2, c[:7] + a[:2], 7, (5, 8, 0))])


@pytest.mark.parametrize("tier", ["dot", "matrix"])
def test_microbatches_hand_their_state_on_and_match_serial_dispatch(open_vulkan, tier):
    graph, (a, b, _), results = graph_of("tiled"), TEXTS, []
    for order in "overlap", "serial":
        with closing(open_vulkan(tier).load(graph, SHAPE, order)) as runner:
            runner.overlap = replace(runner.overlap, chunk=32)
            forward(runner, graph, [(0, a[:1], 0, (0, 1, 0))])
            # The first run ends one row into a microbatch, and the second's snapshot is at an edge.
            runs = [(0, a[:34], 1, (1, 2, 0)), (1, b[:66], 0, (0, 3, 0, 4, 31))]
            forward(runner, graph, runs)
            results.append(runner.logits(range(99)))
            runs = [(0, a[:70], 34, (2, 5, 0)), (2, b[:31] + a[:40], 31, (4, 6, 0))]
            forward(runner, graph, runs)
    assert np.array_equal(*results)


def test_rows_of_one_sequence_that_are_apart_are_refused():
    rows = np.array([(1, 0, 0), (1, 1, 0), (1, 0, 1)], np.int32)
    with pytest.raises(ValueError, match="one run"):
        open_backend("numpy").load(graph_of("tiled"), SHAPE).forward(Step(*rows.T, TABLE))


def test_more_slots_than_a_binding_holds_are_refused(open_vulkan):
    with pytest.raises(DeviceMemoryError, match="fewer sequences"):
        open_vulkan("portable").load(graph_of("published size"), replace(SHAPE, extra_states=1000))
