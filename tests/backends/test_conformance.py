"""The conformance suite: what every backend must do.

It tests the backends that VKQ_TEST_BACKENDS names, with commas between. It needs no PyTorch, so
that it also runs in the environment of a backend whose dependencies clash with that.
"""

import os
from contextlib import closing

import numpy as np
import pytest

import vkq
from abacus import Abacus
from environment import DATA
from every_format import CONTEXT, FORMATS, VOCABULARY, gated_model, irregular_model
from matrices import VALUES, mean_kl, random_values, relative_error
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.quantize.options import with_act_bits
from vkq.tools.random_weights import Recipe, Shape, head_recipe, random_model

SAVED = DATA / "saved-v1"
IDS = list(range(5, 290, 12))
TINY = with_act_bits(
    random_model(Shape(2, 128, 128, 4, 2, 300), Recipe.named("ternary"), head_recipe(2), 128), 16
)


NAMES = os.environ.get("VKQ_TEST_BACKENDS", "numpy,vulkan,cuda").split(",")
NUMPY = open_backend("numpy")
beside_numpy = pytest.mark.parametrize("name", [n for n in NAMES if n != "numpy"], indirect=True)


@pytest.fixture(params=NAMES)
def name(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda_by_name")
    return request.param


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 347, 45), (32, 347, 45)])
def test_integer_matmuls_are_exact(name, shape):
    (tokens, rows, columns), rng = shape, np.random.default_rng(0)
    values = np.vstack([random_values(rng, mode, (32, columns)) for mode in VALUES])[:rows]
    x = rng.integers(-128, 128, (tokens, columns))
    got = vkq.matmul(x, vkq.pack(values), backend=name)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, x @ values.T)


@pytest.mark.parametrize(("act_bits", "tolerance"), [(16, 1e-5), (8, 2e-2), (4, 0.2)])
def test_scaled_matmuls_of_floats(name, act_bits, tolerance):
    rng = np.random.default_rng(1)
    values, scales = random_values(rng, "ternary", (40, 128)), rng.uniform(0.5, 2, (40, 2))
    x = rng.normal(size=(2, 128))
    got = vkq.matmul(x, vkq.pack(values, scales=scales), backend=name, act_bits=act_bits)
    error = relative_error(got, x @ (values * scales.repeat(64, 1)).T)
    assert error < tolerance
    assert act_bits == 16 or error > tolerance / 10  # the activations really were rounded


def test_a_saved_model_gives_its_logits_and_its_text(name):
    with vkq.load(SAVED, backend=name, act_bits=16) as model:
        assert model.backend == name
        logits, text = model.logits(IDS), "".join(model.generate("the sky", max_tokens=8, seed=1))
    assert np.abs(logits - np.load(SAVED.with_name("saved-v1-logits.npy"))).max() < 0.02
    with vkq.load(SAVED, backend="numpy", act_bits=16) as reference:
        assert text == "".join(reference.generate("the sky", max_tokens=8, seed=1)) != ""
    with pytest.raises(vkq.Error, match="closed"):
        model.logits(IDS)


def two_sequences(backend, order):
    """Runs two interleaved sequences over pages that are out of order: one greedy, one sampled."""
    sequences = np.array([0, 1] * 10 + [0] * 53, np.int32)
    positions = np.array([(sequences[:i] == s).sum() for i, s in enumerate(sequences)], np.int32)
    table, tokens = np.array([[3, 0], [2, 1]], np.int32), np.arange(73, dtype=np.int32) * 4
    settings = [Sampling(), Sampling(0.9, top_k=20, repeat_penalty=1.3, seed=5)]
    with closing(backend.load(TINY, CacheShape(2, 128, 4), order)) as runner:
        runner.forward(Step(tokens, sequences, positions, table))
        return runner.logits([72, 19]), list(runner.generate([72, 19], settings, 4))


def test_sequences_share_a_step_in_either_order_of_dispatch(name):
    with closing(open_backend(name)) as backend:
        overlapped, serial = (two_sequences(backend, order) for order in ("overlap", "serial"))
    logits, tokens = two_sequences(NUMPY, "overlap")
    assert mean_kl(logits, overlapped[0]) < 1e-4
    # The plugin shares no op, cache or sampler with vkq, so it checks NumPy too.
    independent, drawn = two_sequences(Abacus(), "overlap")
    assert mean_kl(independent, overlapped[0]) < 1e-4
    assert [greedy for greedy, _ in drawn] == [greedy for greedy, _ in overlapped[1]]
    np.testing.assert_array_equal(overlapped[0], serial[0])
    assert overlapped[1] == serial[1] == tokens


@beside_numpy
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_numpys_matmuls(name, form):
    rng, make = np.random.default_rng(2), FORMATS[form]
    projection = make(rng, 75)
    x = rng.normal(size=(37, make.keywords["inputs"])).astype(np.float32)
    with closing(open_backend(name)) as backend:
        got = np.vstack([backend.project(rows, projection) for rows in (x[:1], x[1:])])
    errors = list(map(relative_error, got, NUMPY.project(x, projection)))
    # Now and then an activation rounds the other way. Dense layers may round their input to f16.
    assert max(errors) < 2e-3
    assert np.median(errors) < (5e-4 if form == "bfloat16" else 1e-5)


def logits_in_steps(backend, graph, sizes, kv_bits):
    """The logits of each step's last row."""
    table, tokens = np.arange(6, dtype=np.int32)[None, ::-1], np.arange(CONTEXT) * 7 % VOCABULARY
    with closing(backend.load(graph, CacheShape(1, CONTEXT, 6, kv_bits))) as runner:
        for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
            positions = np.arange(stop - size, stop, dtype=np.int32)
            runner.forward(
                Step(tokens[positions].astype(np.int32), positions * 0, positions, table)
            )
            yield runner.logits([size - 1])[0]


@beside_numpy
@pytest.mark.parametrize(
    ("make", "kv_bits", "tolerance"), [(gated_model, 16, 4e-2), (irregular_model, 8, 1e-2)]
)
def test_every_operation_gives_numpys_logits(name, make, kv_bits, tolerance):
    graph, sizes = make(), [1, 128, 127, 1]
    with closing(open_backend(name)) as backend:
        got = list(logits_in_steps(backend, graph, sizes, kv_bits))
    assert max(map(relative_error, got, logits_in_steps(NUMPY, graph, sizes, kv_bits))) < tolerance
