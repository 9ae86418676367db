"""SQ-format's products on every tier, against weights and activations worked out apart."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from environment import DATA
from matrices import random_values, relative_error
from sq_matrices import random_sq
from vkq import pack
from vkq.backends import open_backend
from vkq.backends.vulkan import VulkanBackend, find_device
from vkq.dispatch.tuning import KernelConfig
from vkq.engine import Engine
from vkq.errors import DeviceError
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.options import with_act_bits
from vkq.weights.projection import Projection
from vkq.weights.sq import SqFormat
from vkq.weights.transform import INT8, InputTransform

# The matrix tier decodes with the dot tier's kernels.
KERNELS = pytest.mark.parametrize(
    "tier, tokens", [("portable", 2), ("portable", 19), ("dot", 1), ("dot", 19), ("matrix", 19)]
)


@KERNELS
@pytest.mark.parametrize(
    "sq, width",
    [
        (SqFormat(32, 16, 8, 4), 128),  # the most high weights, loaded four words at a time
        (SqFormat(64, 7, 7, 3), 64),  # banks of two words, and fields that straddle words
        (SqFormat(16, 1, 4, 2), 64),  # half a word of them
    ],
    ids=str,
)
def test_integer_products_are_exact(open_vulkan, tier, tokens, sq, width):
    rng = np.random.default_rng(1)
    matrix, weights = random_sq(rng, sq, 70, 3 * width, width)
    x = rng.integers(-128, 128, (tokens, 3 * width))
    got = open_vulkan(tier).multiply(x.astype(np.int8), INT8, matrix)
    np.testing.assert_array_equal(got, x @ weights.T)


@pytest.mark.parametrize(
    "tier, tokens, act_bits",
    [("portable", 1, 16), ("portable", 19, 16), ("dot", 1, 8), ("matrix", 19, 8)],
)
def test_scales_bias_and_padding(open_vulkan, tier, tokens, act_bits):
    rng = np.random.default_rng(2)
    matrix, weights = random_sq(rng, SqFormat(64, 8, 8, 4), 45, 256, 128, scaled=True)
    x, bias = rng.integers(-127, 128, (tokens, 250)), rng.normal(0, 1000, 45).astype(np.float32)
    x[:, ::128] = 127  # every block then has the scale 1, and quantizing loses nothing
    projection = Projection("w", matrix, InputTransform(act_bits, smoothing=np.ones(250)), bias)
    got = open_vulkan(tier).project(x.astype(np.float32), projection)
    assert relative_error(got, x @ weights[:, :250].T + bias) < 1e-5


def test_a_matrix_in_several_bindings():
    physical, rng = find_device(), np.random.default_rng(3)
    backend = VulkanBackend(physical, replace(physical.capabilities, binding_bytes=32 << 10))
    matrix, weights = random_sq(rng, SqFormat(32, 4, 8, 4), 500, 256, 128)
    assert matrix.nbytes > 2 * backend.capabilities.binding_bytes
    x = rng.integers(-128, 128, (1, 256))
    np.testing.assert_array_equal(backend.multiply(x.astype(np.int8), INT8, matrix), x @ weights.T)
    backend.close()


def on_both_grids(rng, tokens):
    """[tokens, 192] that rounding leaves alone only if its first block is int8, and no other."""
    x = rng.choice(np.arange(-15, 16, 2), (tokens, 192))
    x[:, 64:][:, ::8] = 15  # the RMS is then large enough that nothing is clipped
    x[:, :64] = rng.integers(-127, 128, (tokens, 64))
    x[:, 0] = 127
    return x


@KERNELS
@pytest.mark.parametrize("weights_in_sq", [False, True])
def test_outlier_channels_keep_eight_bits(open_vulkan, tier, tokens, weights_in_sq):
    rng = np.random.default_rng(4)
    if weights_in_sq:
        matrix, weights = random_sq(rng, SqFormat(32, 2, 8, 4), 40, 192, 64)
    else:
        weights = random_values(rng, "auto", (40, 192))
        matrix = pack(weights)
    gathered, order = on_both_grids(rng, tokens), rng.permutation(192)
    x = np.empty(gathered.shape, np.float32)
    x[:, order] = gathered
    x[:, order[66]] -= 0.5 * np.sign(gathered[:, 66])  # lost in 4 bits, but not in 8
    projection = Projection("w", matrix, InputTransform(4, permutation=order, wide_blocks=1))
    for backend in open_vulkan(tier), open_backend("numpy"):
        assert relative_error(backend.project(x, projection), gathered @ weights.T) < 1e-5


def test_dynamic_masks_are_refused_by_name(open_vulkan):
    matrix, x = pack(np.ones((3, 64), int)), np.ones((1, 64), np.float32)
    projection = Projection("w", matrix, InputTransform(4, wide_in_block=16))
    with pytest.raises(DeviceError, match="dynamic activation masks.*--backend numpy"):
        open_vulkan("portable").project(x, projection)


@pytest.mark.parametrize(
    "tokens, config",
    [
        (2, KernelConfig.of("decode_fused", PAIRS=8, SLICES=4, AHEAD=2, LANES=8)),
        (3, KernelConfig.of("decode_dot", PAIRS=8, SLICES=4, AHEAD=1)),
        # A thread for each row, where the default tile has two share one.
        (32, KernelConfig.of("prefill_matrix", PAIRS=16, TOKENS=32, PAIR_UNITS=1, TOKEN_UNITS=2)),
    ],
    ids=str,
)
def test_tiles_such_as_a_gpu_takes(open_vulkan, monkeypatch, tokens, config):
    backend, rng = open_vulkan("matrix"), np.random.default_rng(5)
    monkeypatch.setattr(backend, "choose", lambda *_: config)
    matrix, weights = random_sq(rng, SqFormat(64, 3, 8, 4), 70, 320, 64)
    x = rng.integers(-127, 128, (tokens, 320))
    x[:, ::64] = 127
    got = backend.project(x.astype(np.float32), Projection("w", matrix, InputTransform()))
    assert relative_error(got, x @ weights.T) < 1e-6


@pytest.mark.parametrize("tier, act_bits", [("portable", 16), ("dot", 4)])
def test_a_whole_model_with_fused_matrices(open_vulkan, tier, act_bits):
    folder, ids = DATA / "saved-v2", [3, 40]
    graph = with_act_bits(build_graph(open_checkpoint(folder)), act_bits)
    logits = []
    for backend in open_backend("numpy"), open_vulkan(tier):
        with closing(Engine(backend, graph, 64)) as engine:
            logits.append(engine.logits(ids))
    assert relative_error(*logits) < (2e-3 if act_bits == 16 else 2e-2)
