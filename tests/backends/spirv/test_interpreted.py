"""The shipped SPIR-V at the subgroup sizes and matrix shapes that lavapipe cannot run."""

import importlib
import os
import re
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import vkq
from devices import EVERY_FEATURE, LARGE, VENDOR_GPUS
from environment import ROOT
from every_format import FORMATS, gated_model, irregular_model, projection
from gguf_blocks import encode
from gguf_files import tensors_of, write_gguf
from interpreter import InterpretedBackend
from matrices import mean_kl, random_values, relative_error
from op_cases import CASES, TOKENS, expected, low_bit_experts, outputs
from running import NUMPY, logits_in_steps
from vkq.backends.spirv.launches import candidates, launch
from vkq.backends.spirv.pipelines import pipeline_names
from vkq.backends.spirv.tiles import default_config
from vkq.backends.vulkan.probes import probes
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform


def with_subgroups(name, size):
    caps = VENDOR_GPUS[name]
    return replace(caps, subgroup=size, family=caps.family.in_subgroups_of(size), widest_subgroup=0)


# As vkq finds them, and as its timing may change them.
DEVICES = {
    "nvidia": replace(LARGE, units=132),  # which prefetches
    "floor": LARGE.at_floor(),
    **VENDOR_GPUS,
    "arc with matrices": replace(VENDOR_GPUS["arc"], features=EVERY_FEATURE),
    "rdna3 at 64": with_subgroups("rdna3", 64),
    "xe2 at 32": with_subgroups("xe2", 32),
    "adreno-740 at 128": with_subgroups("adreno-740", 128),
}


@pytest.fixture
def backend(request):
    return InterpretedBackend(DEVICES[request.param])


def on_devices(cases, step=5):
    """Each case meets every `step`th device, in turn. VKQ_TEST_EVERY_DEVICE=1 tries all pairs."""
    step = 1 if os.environ.get("VKQ_TEST_EVERY_DEVICE") == "1" else step
    pairs = [(one, case) for i, case in enumerate(cases) for one in list(DEVICES)[i % step :: step]]
    return pytest.mark.parametrize(("backend", "case"), pairs, indirect=["backend"])


def worst_error(got, wanted):
    return max(map(relative_error, got, wanted))


def test_the_self_test_passes_and_covers_every_kernel(monkeypatch):
    """On each device, it also covers what real models would use there."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    workloads, covered = importlib.import_module("vendors.workloads"), set()
    for device, capabilities in DEVICES.items():
        backend = InterpretedBackend(capabilities)
        with closing(probes(backend)) as each:
            assert [name for name, is_right in each if not is_right()] == [], device
        assert {use.task.kernel for use in workloads.uses(capabilities)} <= backend.kernels, device
        covered |= backend.kernels
    for_benchmarks = re.compile("ceiling_.*|.*_switch|.*padded")
    assert covered == {name for name in pipeline_names() if not for_benchmarks.fullmatch(name)}


@on_devices(CASES)
def test_ops_agree_with_the_reference(backend, case):
    has_units = "half_matrix" in backend.capabilities.features
    assert worst_error(outputs(backend, case), expected(case)) < CASES[case][3 if has_units else 2]


def assert_scaled(backend, layer, inputs, batches):
    """`prefill_half` does not round activations as the reference does, which makes for 0.8%."""
    for tokens in batches:
        x = np.random.default_rng(tokens).normal(size=(tokens, inputs)).astype(np.float32)
        assert worst_error(backend.project(x, layer), NUMPY.project(x, layer)) < 1.5e-2


@on_devices(FORMATS)
def test_formats_agree_with_the_reference(backend, case):
    layer = FORMATS[case](np.random.default_rng(0), 70)
    assert_scaled(backend, layer, FORMATS[case].keywords["inputs"], [1, 7, 137])


@on_devices(["Q2_K", "Q4_K", "Q6_K", "IQ2_XXS", "IQ4_NL", "MXFP4"])
def test_gguf_types_agree_with_their_weights(backend, case, tmp_path):
    rng = np.random.default_rng(0)
    stored = encode(rng.normal(0, 0.05, (70, 256)), case)
    path = write_gguf(tmp_path / "model.gguf", {}, {"w": stored})
    layer = Projection("w", read_matrix(tensors_of(path)["w"], 0), InputTransform())
    for tokens in 1, 7, 137:
        x = rng.normal(size=(tokens, 256)).astype(np.float32)
        assert worst_error(backend.project(x, layer), x @ stored.weights.T) < 2e-2


def assert_exact(backend, mode, tokens, columns=379):
    rng = np.random.default_rng(1)
    values, x = random_values(rng, mode, (170, columns)), rng.integers(-128, 128, (tokens, columns))
    got = backend.multiply(x.astype(np.int8), INT8, vkq.pack(values, mode))
    np.testing.assert_array_equal(got, x @ values.T)


@on_devices(["binary", "ternary", "quaternary", "bipolar4", "auto"])
def test_the_tiles_of_a_large_model_are_exact(backend, case):
    def as_if_large(problem, device):
        tokens = 512 if problem.tokens > 128 else problem.tokens
        large = replace(problem, rows=28672, format=replace(problem.format, columns=4096))
        config = default_config(replace(large, tokens=tokens), device)
        assert launch(config, problem, device)
        return config

    backend.choose = as_if_large
    assert_exact(backend, case, 1, columns=4096)
    for tokens in 8, 30, 137:
        assert_exact(backend, case, tokens)
    assert_scaled(backend, projection(np.random.default_rng(0), 170, 4096, "ternary"), 4096, [1])


@on_devices([2, 20, 70])
def test_tiles_that_tuning_may_choose_are_exact(backend, case):
    rng = np.random.default_rng(case)

    def at_random(problem, device):
        configs = list(candidates(problem, device))
        name = rng.choice(sorted({config.pipeline for config in configs}))
        return rng.choice([config for config in configs if config.pipeline == name])

    backend.choose = at_random
    for _ in range(4):
        assert_exact(backend, "auto", case)


MODELS = {
    "layer pairs": (gated_model, 16),
    "an 8-bit cache": (gated_model, 8),
    "irregular sizes": (irregular_model, 16),
    "experts": (lambda: low_bit_experts(mode="bipolar4", group=32, table="center"), 16),
    "mixed experts": (lambda: low_bit_experts(mode="mixed", rotate=True, bias=True), 16),
}


@cache
def logits_of(backend, name):
    make, kv_bits = MODELS[name]
    return logits_in_steps(backend, make(), list(range(TOKENS)), (46, 3, 1), kv_bits)


@on_devices(MODELS, step=3)
def test_models_agree_with_the_reference(backend, case):
    got, wanted = logits_of(backend, case), logits_of(NUMPY, case)
    assert mean_kl(wanted, got) < 2e-3 and worst_error(got, wanted) < 5e-2
