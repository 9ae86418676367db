"""The kernels that stage weights in shared memory, and unpack them in registers."""

import numpy as np
import pytest

from environment import ON_GPU
from every_format import projection
from matrices import relative_error
from running import NUMPY
from vkq.backends.cuda import tuned
from vkq.backends.cuda.signed import SignedTiles, takes_signed
from vkq.backends.cuda.small_batch import SmallBatchTiles, takes_small_batch

ROWS, INPUTS = 150, 5 * 128 - 9  # neither fills its last tile


def assert_agrees(cuda, plan, takes, tokens, mode, **settings):
    def choose(problem, gpu):
        assert takes(problem) and plan.fits(problem, gpu)
        return plan

    rng = np.random.default_rng(tokens)
    layer = projection(rng, ROWS, INPUTS, mode, **settings)
    x, cuda.choose = rng.normal(size=(tokens, INPUTS)).astype(np.float32), choose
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


@pytest.mark.skipif(ON_GPU, reason="the choice depends on the card")
@pytest.mark.parametrize(
    ("tokens", "mode", "kernel"),
    [
        (1, "ternary", "decode"),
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

    layer, hopper.choose = projection(np.random.default_rng(0), ROWS, 1280, mode), choose
    with pytest.raises(StopIteration, match=f"^{kernel}$"):
        hopper.project(np.ones((tokens, 1280), np.float32), layer)
