"""The kernels that each family of GPUs gets, interpreted at its own subgroup size."""

from dataclasses import replace

import numpy as np
import pytest

import vkq
from devices import VENDOR_GPUS
from every_format import FORMATS
from gguf_blocks import encode
from gguf_files import tensors_of, write_gguf
from interpreter import InterpretedBackend
from matrices import mean_kl, random_values, relative_error
from running import NUMPY, logits_in_steps
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.tools.random_weights import Recipe, Shape, head_recipe, random_model
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform


@pytest.mark.parametrize("gpu", ["rdna2", "iris-xe", "mali-g610", "pi-5", "m1"])
@pytest.mark.parametrize("mode", ["binary", "ternary", "bipolar4", "bipolar8", "auto"])
def test_products_are_exact(gpu, mode):
    backend, rng = InterpretedBackend(VENDOR_GPUS[gpu]), np.random.default_rng(0)
    values = random_values(rng, mode, (70, 700))
    for tokens in 1, 7, 40:
        x = rng.integers(-128, 128, (tokens, 700))
        got = backend.multiply(x.astype(np.int8), INT8, vkq.pack(values, mode))
        np.testing.assert_array_equal(got, x @ values.T)


@pytest.mark.parametrize("case", FORMATS)
@pytest.mark.parametrize("gpu", ["mali-g610", "pi-5", "popcount"])
def test_formats_agree_with_the_reference(gpu, case):
    m1 = VENDOR_GPUS["m1"]
    caps = VENDOR_GPUS.get(gpu) or replace(m1, family=replace(m1.family, popcount_planes=8))
    backend, rng = InterpretedBackend(caps), np.random.default_rng(1)
    layer, inputs = FORMATS[case](rng, 70), FORMATS[case].keywords["inputs"]
    for tokens in (1, 7, 20) if gpu == "mali-g610" else (1, 2):
        x = rng.normal(size=(tokens, inputs)).astype(np.float32)
        assert relative_error(backend.project(x, layer), NUMPY.project(x, layer)) < 1e-3


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q6_K", "IQ2_XS", "IQ1_S", "IQ4_NL", "MXFP4"])
def test_gguf_types_agree_with_their_weights_word_by_word(kind, tmp_path):
    backend, rng = InterpretedBackend(VENDOR_GPUS["mali-g610"]), np.random.default_rng(2)
    stored = encode(rng.normal(0, 0.05, (70, 512)), kind)
    path = write_gguf(tmp_path / "model.gguf", {}, {"w": stored})
    layer = Projection("w", read_matrix(tensors_of(path)["w"], 0), InputTransform())
    for tokens in 1, 7, 20:
        x = rng.normal(size=(tokens, 512)).astype(np.float32)
        assert relative_error(backend.project(x, layer), x @ stored.weights.T) < 1e-2


@pytest.mark.parametrize(
    ("gpu", "head_size", "kernel"),
    [
        ("m1", 64, "decode_attention_popcount"),
        ("iris-xe", 64, "decode_attention"),
        ("iris-xe", 128, "attention_subgroup"),  # in a wider subgroup than the matmuls have
    ],
)
def test_a_model_agrees_with_the_reference(gpu, head_size, kernel):
    backend, shape = InterpretedBackend(VENDOR_GPUS[gpu]), Shape(1, 2 * head_size, 128, 2, 1, 100)
    graph = random_model(shape, Recipe.named("ternary"), head_recipe(8), 64)
    got, wanted = (
        logits_in_steps(one, graph, list(range(22)), (20, 1, 1)) for one in (backend, NUMPY)
    )
    assert mean_kl(wanted, got) < 2e-3 and kernel in backend.kernels
