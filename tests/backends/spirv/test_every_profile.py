"""Products and a model of mixed modes, under each profile and at each subgroup size."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import vkq
from environment import ON_GPU
from matrices import VALUES, mean_kl, random_values
from vkq.backends import open_backend, vulkan
from vkq.backends.base import Sampling
from vkq.backends.spirv.profiles import DEVICE_CLASSES
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.dispatch.waves import schedule
from vkq.engine import Engine
from vkq.tools.random_weights import Recipe, Shape, head_recipe, random_model
from vkq.weights.modes import BINARY, QUATERNARY, TERNARY
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform

# Wider modes take several times as long to compile, so they are left to the products.
MODES = Recipe((BINARY, TERNARY, QUATERNARY))
MIXED = random_model(Shape(1, 128, 128, 4, 2, 300), MODES, head_recipe(1), 64)
PROMPT = np.random.default_rng(0).integers(0, 300, 30).tolist()


def assert_products_are_exact(backend):
    """Every mode, with the weights at an offset among poison. A race would show in the repeats."""
    rng = np.random.default_rng(1)
    values = np.vstack([random_values(rng, mode, (32, 45)) for mode in VALUES])[:-5]
    projection = Projection("w", vkq.pack(values), InputTransform())
    poison = np.full(200_000, 0xFFA5A5A5, np.uint32)
    for tokens in 1, 32:
        x = rng.integers(-128, 128, (tokens, 45))
        with backend.workspace() as space:
            slab = space.heap.upload([poison]).buffer.place.slab
            slab.used = 768  # so that what follows is placed inside the poison
            matmul = VulkanMatmul(space, projection, 45, tokens, INT8)
            assert matmul.loaded.weights.shards[0].at.buffer.place.offset == 768
            matmul.write(x)
            program = space.record(schedule(matmul.tasks(backend.choose)))
            for _ in range(20):
                matmul.poison()
                program.run()
                np.testing.assert_array_equal(matmul.read(tokens).view(np.int32), x @ values.T)


def logits_and_tokens(backend):
    with closing(Engine(backend, MIXED, 64)) as engine:
        tokens = list(engine.generate(PROMPT, Sampling(), 3))
        # One row at a time, so that the head needs no more kernels.
        logits = [engine.logits(PROMPT[:stop], first=stop - 1)[0] for stop in range(10, 31)]
    return np.array(logits), tokens


def assert_agreement(got, wanted):
    """Rounded activations differ a little between kernels, so logits are compared by KL."""
    assert mean_kl(wanted[0], got[0]) < 2e-3
    assert got[1] == wanted[1]


@cache
def unrestricted():
    with closing(open_backend("vulkan")) as backend:
        return logits_and_tokens(backend)


@cache
def conforming_run(capabilities):
    """Several profiles come to the same on a device with low limits of its own."""
    with closing(vulkan.VulkanBackend(vulkan.find_device(), capabilities)) as backend:
        assert_products_are_exact(backend)
        return logits_and_tokens(backend)


def test_unrestricted_kernels_agree_with_numpy():
    with closing(open_backend("vulkan")) as backend:
        if width := os.environ.get("LP_NATIVE_VECTOR_WIDTH"):
            assert backend.capabilities.subgroup == int(width) // 32
            assert "subgroups" in backend.capabilities.features
        assert_products_are_exact(backend)
    assert_agreement(unrestricted(), logits_and_tokens(open_backend("numpy")))


@pytest.mark.parametrize("profile", DEVICE_CLASSES)
def test_each_profile_agrees_with_the_unrestricted_run(profile):
    with closing(open_backend(profile=profile)) as backend:
        # A software driver gets other tiles than the GPUs that the profile stands for.
        as_a_gpu = replace(backend.capabilities, is_gpu=True)
    assert_agreement(conforming_run(as_a_gpu), unrestricted())


@pytest.mark.skipif(ON_GPU, reason="sets lavapipe's vector width")
@pytest.mark.parametrize("size", [4, 16])  # lavapipe's own is 8
def test_other_subgroup_sizes_agree_with_numpy(size, tmp_path):
    test = f"{__file__}::{test_unrestricted_kernels_agree_with_numpy.__name__}"
    settings = {"LP_NATIVE_VECTOR_WIDTH": str(32 * size), "MESA_SHADER_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
