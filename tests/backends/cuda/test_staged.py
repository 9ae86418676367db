"""The kernels that stage weights in shared memory, and unpack them in registers."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from environment import ON_GPU
from every_format import linear, norm, projection, rotary
from matrices import relative_error
from running import NUMPY
from vkq.backends.base import CacheShape, Step
from vkq.backends.cuda import tuned
from vkq.backends.cuda.one_token import OneTokenTiles, one_token_tiles, takes_one_token
from vkq.backends.cuda.signed import SignedTiles, takes_signed
from vkq.backends.cuda.small_batch import SmallBatchTiles, takes_small_batch
from vkq.backends.cuda.tiles import decode_tiles
from vkq.graph.builder import Builder

ROWS, INPUTS = 150, 5 * 128 - 9  # neither fills its last tile


def assert_agrees(cuda, plan, takes, tokens, mode, inputs=INPUTS, **settings):
    def choose(problem, gpu):
        assert takes(problem) and plan.fits(problem, gpu)
        return plan

    rng = np.random.default_rng(tokens)
    layer = projection(rng, ROWS, inputs, mode, **settings)
    x, cuda.choose = rng.normal(size=(tokens, inputs)).astype(np.float32), choose
    assert max(map(relative_error, cuda.project(x, layer), NUMPY.project(x, layer))) < 1e-5


@pytest.mark.parametrize(
    ("tokens", "plan", "mode", "settings"),
    [
        (2, SmallBatchTiles(3, 2, 4), "binary", {"table": "row", "bias": True}),
        (3, SmallBatchTiles(1, 4, 1), "ternary", {"group": 64}),
        (7, SmallBatchTiles(2, 2, 2), "quaternary", {"group": 16, "table": "float16 offsets"}),
        (5, SmallBatchTiles(1, 3, 3), "bipolar3", {"group": 32, "table": "zero points"}),
        (13, SmallBatchTiles(2, 1, 2), "bipolar8", {"group": 128, "smoothing": True}),
    ],
)
def test_small_batches_agree_with_the_reference(cuda, tokens, plan, mode, settings):
    assert_agrees(cuda, plan, takes_small_batch, tokens, mode, **settings)


@pytest.mark.parametrize(
    ("plan", "mode", "settings"),
    [
        (SignedTiles(128, 1), "ternary", {"group": 64, "bias": True}),
        (SignedTiles(64, 2), "quaternary", {"group": 64, "table": "center"}),
        (SignedTiles(128, 2), "binary", {"table": "row"}),
        (SignedTiles(64, 1), "bipolar5", {"group": 128, "act_bits": 4}),
    ],
)
def test_signed_prefill_agrees_with_the_reference(hopper, plan, mode, settings):
    assert_agrees(hopper, plan, takes_signed, 140, mode, **settings)


@pytest.mark.parametrize(
    ("plan", "mode", "settings"),
    [
        (OneTokenTiles(1, 2, 1), "binary", {"group": 128, "bias": True}),
        (OneTokenTiles(4, 3, 2, 1), "ternary", {"group": 64, "smoothing": True}),
        (OneTokenTiles(6, 1, 1), "quaternary", {"group": 64, "table": "center"}),
        (OneTokenTiles(3, 4, 3), "bipolar2", {"group": 128, "rotate": True}),
        (OneTokenTiles(2, 5, 1), "binary", {"group": 64, "permutation": True}),
    ],
)
def test_one_token_agrees_with_the_reference(hopper, plan, mode, settings):
    assert_agrees(hopper, plan, takes_one_token, 1, mode, 5 * 128, **settings)


@pytest.mark.parametrize(("mode", "group", "head"), [("binary", 128, 128), ("ternary", 64, 32)])
def test_one_token_takes_a_layers_norms_and_epilogues(hopper, mode, group, head):
    rng, g = np.random.default_rng(0), Builder()
    layer, angles = partial(linear, rng, mode=mode, group=group), rotary(head // 2)
    x = g.embed(projection(rng, 16, 256, "float16"), 256)
    for _ in g.layers(1):
        h = norm(rng, x)
        q, k, v = (layer(h, rows) for rows in (256, 128, 128))
        x = x + layer(q.rope(angles, head).attend(k.rope(angles, head), v, head), 256)
        h = norm(rng, x)
        x = x + layer(layer(h, 256).activate("silu") * layer(h, 256), 256)
    graph = g.graph(layer(norm(rng, x), 70), 64)

    def run(backend):
        with closing(backend.load(graph, CacheShape(1, 64, 1))) as runner:
            for step in range(12):
                token, position = np.int32([step]), np.int32([step % 2])
                runner.forward(Step(token, 0 * token, position, np.int32([[0]])))
                if step % 2:
                    yield runner.logits([0])

    hopper.choose = one_token_tiles
    got = list(run(hopper))
    # The least difference can move a rounding, so only some of the runs agree closely.
    assert max(map(relative_error, got, list(run(NUMPY)))) < 4e-2
    hopper.choose = decode_tiles
    assert min(map(relative_error, got, list(run(hopper)))) < 1e-5


@pytest.mark.skipif(ON_GPU, reason="the choice depends on the card")
@pytest.mark.parametrize(
    ("tokens", "mode", "kernel"),
    [
        (1, "ternary", "decode_bits"),
        (1, "bipolar3", "decode"),
        (2, "ternary", "decode"),
        (4, "binary", "decode_matrix"),
        (4, "mixed", "decode"),
        (512, "ternary", "prefill_signed"),
        (512, "mixed", "prefill"),
    ],
)
def test_each_batch_gets_the_kernel_that_suits_its_format(hopper, tokens, mode, kernel):
    def choose(problem, gpu):
        raise StopIteration(tuned.default_configs(problem, gpu)[0].pipeline)

    layer, hopper.choose = projection(np.random.default_rng(0), ROWS, 4096, mode), choose
    with pytest.raises(StopIteration, match=f"^{kernel}$"):
        hopper.project(np.ones((tokens, 4096), np.float32), layer)
