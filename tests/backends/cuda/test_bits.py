"""The 1-bit tensor-core kernels against NumPy."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import vkq
from environment import ON_GPU
from every_format import projection, rotary
from matrices import relative_error
from op_cases import hadamard
from running import NUMPY, logits_in_steps
from vkq.backends.base import CacheShape, Step
from vkq.backends.cuda.bits import FewTiles, ManyTiles, few_tiles
from vkq.backends.cuda.tiles import decode_tiles, prefill_tiles
from vkq.backends.numpy.backend import NumpyBackend
from vkq.graph.builder import Builder
from vkq.weights.modes import BINARY, MODES, QUATERNARY, TERNARY, bipolar
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform

FEW, FEWER = FewTiles(8, 32, 4, 1), FewTiles(1, 16, 2, 2)
SMALL, LARGE = ManyTiles(32, 32, 2, 1, 2, 2, 0), ManyTiles(64, 128, 2, 2, 2, 1, 0)
SMALL_HOPPER, LARGE_HOPPER = ManyTiles(64, 32, 4, 1, 2, 2, 1), ManyTiles(128, 128, 4, 1, 2, 1, 1)


def on_grid(rng, mode, *shape):
    return rng.integers(0, mode.levels, shape) * mode.step - mode.zero


def use(cuda, plan, drawn=False):
    """A `drawn` plan that does not fit its product is drawn again."""
    if getattr(plan, "warpgroups", 0):
        if ON_GPU and cuda.gpu.architecture != 90:
            pytest.skip("warpgroup instructions are Hopper's")
        cuda.gpu.architecture = 90

    def choose(problem, device):
        if drawn:
            assume(plan.fits(problem, device))
        assert plan.fits(problem, device)
        return plan

    cuda.choose = choose


@pytest.mark.parametrize(
    ("plan", "mode", "grid", "size"),
    [
        (FEW, TERNARY, INT8, (11, 77, 300)),
        (FEW, bipolar(3), bipolar(3), (5, 40, 2700)),
        (FEWER, BINARY, BINARY, (2, 1, 1000)),
        (FEWER, bipolar(8), TERNARY, (1, 33, 2048)),
        (SMALL, QUATERNARY, bipolar(2), (35, 40, 1000)),
        (SMALL, bipolar(8), INT8, (3, 33, 1)),
        (LARGE, TERNARY, bipolar(4), (70, 131, 700)),
        (SMALL_HOPPER, bipolar(2), bipolar(2), (65, 48, 1400)),
        (LARGE_HOPPER, bipolar(3), QUATERNARY, (130, 136, 1025)),
    ],
)
def test_integer_products_are_exact(cuda, plan, mode, grid, size, drawn=False):
    use(cuda, plan, drawn)
    (tokens, rows, columns), rng = size, np.random.default_rng(0)
    w, x = on_grid(rng, mode, rows, columns), on_grid(rng, grid, tokens, columns)
    y = cuda.multiply(x.astype(np.int8), grid, vkq.pack(w, mode.name))
    assert y.dtype == np.int32
    assert np.array_equal(y, x @ w.T)


@pytest.mark.parametrize(
    ("plan", "mode", "bits", "groups", "token_scale", "kind", "extra"),
    [
        (FEW, bipolar(2), 8, 8, False, np.float16, None),
        (FEWER, TERNARY, 3, 1, False, np.float32, "offsets"),
        (FEW, QUATERNARY, 2, 1, True, np.float16, "centers"),
        (SMALL, bipolar(3), 4, 8, True, np.float32, "centers"),
        (LARGE, bipolar(2), 2, 8, False, np.float16, "offsets"),
        (LARGE, BINARY, 1, 1, False, np.float16, None),
        (SMALL_HOPPER, bipolar(4), 2, 1, True, np.float32, "offsets"),
    ],
)
def test_scaled_products_match_numpy(cuda, plan, mode, bits, groups, token_scale, kind, extra):
    use(cuda, plan)
    rng, rows = np.random.default_rng(1), 72 if extra else 70
    scales = rng.uniform(-2, 2, (rows, groups))
    matrix = vkq.pack(on_grid(rng, mode, rows, 1000), mode.name, scales=scales)
    tables = {"offsets": rng.normal(size=scales.shape).astype(kind)}
    tables["centers"] = rng.integers(-2, 3, scales.shape, np.int16)
    more = {extra: tables[extra]} if extra else {"center": 0.5}
    matrix = replace(matrix, scales=scales.astype(kind), **more)
    bias = None if extra else rng.normal(size=rows).astype(np.float32)
    projection = Projection("w", matrix, InputTransform(bits, token_scale=token_scale), bias)
    x = rng.normal(size=(19, 1000)).astype(np.float32)
    y, wanted = cuda.project(x, projection), NumpyBackend().project(x, projection)
    assert relative_error(y, wanted) < 1e-4


def test_any_widths_and_shape_are_exact(cuda):
    sizes = st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 1200))
    plans = [FEW, FEWER, SMALL, LARGE] + [SMALL_HOPPER] * (cuda.gpu.architecture == 90)
    grids = st.sampled_from([INT8, *MODES[:-1]])

    @settings(max_examples=24 if ON_GPU else 6)
    @given(st.sampled_from(plans), st.sampled_from(MODES), grids, sizes)
    def check(plan, mode, grid, size):
        test_integer_products_are_exact(cuda, plan, mode, grid, size, drawn=True)

    check()


def test_the_largest_sums_survive_their_rotation(cuda):
    use(cuda, ManyTiles(16, 32, 1, 1, 2, 1, 0))
    w, x = (
        np.array([[255], [-255]]).repeat(1 << 15, 1),
        np.array([[127], [-128]]).repeat(1 << 15, 1),
    )
    y = cuda.multiply(x.astype(np.int8), INT8, vkq.pack(w, "bipolar8"))
    assert np.array_equal(y, x @ w.T)


@pytest.mark.parametrize(("plan", "by_token"), [(FEW, False), (LARGE, True)])
def test_a_model_runs_with_every_epilogue(cuda, plan, by_token):
    """Against the int8 kernels, which round activations alike, as NumPy does not."""
    rng, graph = np.random.default_rng(0), Builder()
    gain = rng.uniform(0.5, 1.5, 128).astype(np.float32)
    options = {"act_bits": 3, "rotate": True, "table": by_token and "row", "token_scale": by_token}
    q, k, v, out, gate, up, down, head = (
        projection(rng, 128, 128, "ternary", **options) for _ in range(8)
    )
    x = graph.embed(projection(rng, 128, 128, "float32"), 128)
    for _ in graph.layers(1):
        h, angles = x.norm(gain, 1e-5), rotary(32)
        queries, keys = (h.matmul(one).rope(angles, 64) for one in (q, k))
        x = x + queries.attend(keys, h.matmul(v), 64).matmul(out)
        h = x.norm(gain, 1e-5)
        x = x + (h.matmul(gate).activate("silu") * h.matmul(up)).matmul(down)
    model = graph.graph(x.norm(gain, 1e-5).matmul(head), 64)
    rows, logits = np.arange(11, dtype=np.int32), []
    use(cuda, plan)

    def on_bytes(problem, device):
        return (prefill_tiles if problem.tokens > 8 else decode_tiles)(problem, device)

    for choose in cuda.choose, on_bytes:
        cuda.choose = choose
        with closing(cuda.load(model, CacheShape(1, 64, 1))) as runner:
            runner.forward(Step(3 * rows, 0 * rows, rows, np.zeros((1, 1), np.int32)))
            logits.append(runner.logits([0, 5, 10]))
    assert relative_error(*logits) < 1e-4


def test_a_few_tokens_are_packed_under_a_rotation_of_many_blocks(cuda):
    rng, g = np.random.default_rng(0), Builder()
    x = g.embed(projection(rng, 8, 2048, "float16"), 2048)
    for _ in g.layers(1):
        x = hadamard(rng, x, 1024).matmul(projection(rng, 64, 2048, "binary"))
    graph, cuda.choose = g.graph(x * -1.0, 64), few_tiles
    with closing(cuda.load(graph, CacheShape(1, 64, 1))) as runner:
        assert "bits_pack" in {task.kernel for wave in runner.waves("body", 4) for task in wave}
    got, wanted = (logits_in_steps(one, graph, range(4), [4]) for one in (cuda, NUMPY))
    assert relative_error(got, wanted) < 2e-3
