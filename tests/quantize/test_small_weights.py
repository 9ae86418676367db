"""Weights too small for f16 are held as well as any others."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import vkq
from every_format import projection
from matrices import relative_error
from running import NUMPY, graph_of
from tiny_models import write_llama
from vkq.backends.vulkan import VulkanBackend, find_device
from vkq.graph.passes.fuse import fuse
from vkq.quantize.calibrate import text
from vkq.quantize.calibrate.job import quantize_model
from vkq.quantize.options import QuantizeOptions
from vkq.weights.sq import SqFormat

IDS = list(range(5, 290, 12))
LAYER = "model.layers.0"


def shrink_a_matrix(t):
    t[f"{LAYER}.mlp.up_proj.weight"] *= 2**-18
    t[f"{LAYER}.mlp.down_proj.weight"] *= 2**18


def shrink_a_group(t):
    t[f"{LAYER}.input_layernorm.weight"] *= 2**24
    for part in "qkv":
        t[f"{LAYER}.self_attn.{part}_proj.weight"] *= 2**-24


def shrink_the_head(t):
    t["model.norm.weight"] *= 2**20
    t["lm_head.weight"] *= 2**-20


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders that all hold the same function, by the edit that made each."""
    folders = {}
    for edit in None, shrink_a_matrix, shrink_a_group, shrink_the_head:
        folder = write_llama(tmp_path_factory.mktemp("m"), tokenizer=False, num_hidden_layers=1)
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        if edit:
            edit(tensors)
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        folders[edit] = folder
    return folders


def run(folder, backend="numpy", ids=IDS, **options):
    with vkq.load(folder, backend=backend, context=64, **options) as model:
        return model.logits(ids), model.bits_per_weight


@pytest.mark.parametrize("options", [{"mode": "bipolar8"}, {"bits": 4.5}], ids=str)
@pytest.mark.parametrize("edit", [shrink_a_matrix, shrink_a_group, shrink_the_head])
def test_rounding_loses_no_more_and_takes_no_more(models, edit, options):
    exact, (usual, bits) = run(models[None])[0], run(models[None], **options)
    small, its_bits = run(models[edit], **options)
    assert relative_error(small, exact) < 1.2 * relative_error(usual, exact)
    assert its_bits == bits


def test_matrices_that_are_lifted_together_still_stack(models):
    usual, small = (graph_of(models[edit], bits=4.5) for edit in (None, shrink_a_group))
    assert len(fuse(small).body.ops) == len(fuse(usual).body.ops)


@pytest.mark.parametrize("sq", [None, SqFormat.of()], ids=["modes", "sq"])
def test_calibration_loses_little_more_within_its_budget(models, tmp_path, monkeypatch, sq):
    monkeypatch.setattr(text, "TOKENS", {"normal": 512})
    monkeypatch.setattr(text, "_CHUNK", 64)
    options, errors = QuantizeOptions(bits=None if sq else 7), []
    for edit in None, shrink_a_group:
        result = quantize_model(models[edit], tmp_path / "out", options, NUMPY, sq=sq)
        errors.append(relative_error(run(tmp_path / "out")[0], run(models[None])[0]))
        assert sq or result.bits_per_weight <= 7
    assert errors[1] < 1.4 * errors[0]


def test_small_float_weights_keep_their_digits_on_a_gpu(models):
    got, _ = run(models[shrink_a_group], "vulkan", IDS[:3])
    assert relative_error(got, run(models[None], ids=IDS[:3])[0]) < 5e-3


def test_subnormal_scales_are_read_by_a_driver_that_would_flush_them():
    rng, physical = np.random.default_rng(0), find_device()
    layer = projection(rng, 96, 128, "binary", group=64, table="float16 offsets")
    # Both signs, on both sides of the least normal half.
    bits = rng.integers(1, 0x800, (2, 96, 2), np.uint16) | rng.choice(
        np.uint16([0, 0x8000]), (2, 96, 2)
    )
    scales, offsets = bits.view(np.float16)
    layer = replace(layer, matrix=replace(layer.matrix, scales=scales, offsets=offsets))
    x = rng.normal(size=(1, 128)).astype(np.float32)
    flushing = replace(physical.capabilities.up_to("dot"), flushes_halves=True)
    with closing(VulkanBackend(physical, flushing)) as backend:
        assert relative_error(backend.project(x, layer), NUMPY.project(x, layer)) < 1e-5
