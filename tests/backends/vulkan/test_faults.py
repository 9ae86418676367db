"""Each fault of the driver gives its own error, leaks nothing, and leaves the process usable."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import vkq
from faulty_driver import (
    DEVICE_LOST,
    DEVICE_MEMORY,
    HOST_MEMORY,
    PROMPT,
    TIMEOUT,
    TINY,
    FaultyDriver,
    finish_closing,
    tiny_tokens,
)
from vkq.backends.base import Sampling
from vkq.backends.vulkan import logical, open_backend
from vkq.engine import Engine
from vkq.errors import DeviceLostError, DeviceMemoryError, DeviceTimeoutError, ModelError
from vkq.graph.builder import Builder
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection


@pytest.fixture(scope="module")
def sound_run():
    """The tokens, and the number of calls that they took."""
    with pytest.MonkeyPatch.context() as patch:
        driver = FaultyDriver(patch)
        return tiny_tokens(), driver.calls


@pytest.fixture(scope="module")
def right_tokens(sound_run):
    return sound_run[0]


@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkWaitForFences"])
def test_a_lost_device_is_an_error_from_then_on(driver, right_tokens, call):
    with closing(open_backend()) as backend, closing(Engine(backend, TINY, 64)) as engine:
        driver.fail(call, DEVICE_LOST, at=3)
        with pytest.raises(DeviceLostError, match="lost"):
            list(engine.generate(PROMPT[:1], Sampling(), 9))
        submitted = driver.calls["vkQueueSubmit"]
        with pytest.raises(DeviceLostError):
            engine.logits(PROMPT[:1])
    assert driver.calls["vkQueueSubmit"] == submitted
    assert not driver.leaked
    assert tiny_tokens() == right_tokens


def test_a_hung_device_times_out_and_is_freed_only_once_it_stops(driver, right_tokens, monkeypatch):
    with closing(open_backend()) as backend, closing(Engine(backend, TINY, 64)) as engine:
        engine.logits(PROMPT[:1])
        with monkeypatch.context() as patch:
            patch.setattr(logical, "CPU_PATIENCE", 0.01)
            patch.setattr(logical, "GPU_PATIENCE", 0.01)
            driver.replaced["vkWaitForFences"] = lambda *_: TIMEOUT
            for _ in range(2):
                with pytest.raises(DeviceTimeoutError, match="has not answered"):
                    engine.logits(PROMPT[:1])
    assert driver.live["Memory"] and not driver.calls["vkQueueWaitIdle"]
    driver.replaced.clear()
    for _ in range(2):  # opening a device tidies up after earlier ones
        assert tiny_tokens() == right_tokens
    assert not driver.leaked


@pytest.mark.parametrize(
    "call",
    [
        "vkCreateDevice",
        "vkCreateCommandPool",
        "vkCreatePipelineLayout",
        "vkCreateBuffer",
        "vkBindBufferMemory",
        "vkAllocateCommandBuffers",
        "vkEndCommandBuffer",
        "vkCreateFence",
        "vkQueueSubmit",
        "vkCreateShaderModule",
        "vkCreateDescriptorPool",
        "vkAllocateDescriptorSets",
    ],
)
def test_a_failure_halfway_leaks_nothing(driver, sound_run, call):
    driver.fail(call, HOST_MEMORY, at=(sound_run[1][call] + 1) // 2)
    with pytest.raises(DeviceMemoryError, match="out of memory"):
        tiny_tokens()
    finish_closing()
    assert not driver.leaked


def test_after_a_failed_allocation_the_same_device_loads_again(driver, right_tokens):
    backend = open_backend()
    driver.replaced["vkAllocateMemory"] = lambda real, *arguments: (
        DEVICE_MEMORY if driver.live["Memory"] else real(*arguments)
    )
    with pytest.raises(DeviceMemoryError, match="cannot allocate.*--context.*smaller file"):
        Engine(backend, TINY, 64)
    assert not driver.live["Memory"]
    driver.replaced.clear()
    assert tiny_tokens(backend) == right_tokens


def test_matmul_opens_a_lost_device_afresh(driver):
    x, w = np.ones((1, 64), np.int8), vkq.pack(np.ones((3, 64), int), "binary")
    driver.fail("vkQueueSubmit", DEVICE_LOST, at=2)
    with pytest.raises(DeviceLostError):
        vkq.matmul(x, w, backend="vulkan")
    assert vkq.matmul(x, w, backend="vulkan").tolist() == [[64] * 3]


def gated_model(gate):
    """Every logit is 64 * gate ** 2, by way of a squared ReLU."""

    def constant(value):
        return Projection("w", DenseMatrix(np.full((64, 64), value, np.float16)))

    graph, gated = Builder(), replace(constant(0), bias=np.full(64, gate, np.float32))
    x = graph.embed(constant(1), 64)
    for _ in graph.layers(1):
        x = x.norm(np.ones(64, np.float32), 0.0)
        x = x.matmul(gated).activate("relu2") * x.matmul(constant(1 / 64))
    return graph.graph(x.matmul(constant(1)), 64)


def test_values_past_f16_stay_finite_and_those_past_f32_are_an_error(open_vulkan):
    with closing(Engine(open_vulkan("dot"), gated_model(300), 64)) as engine:
        np.testing.assert_allclose(engine.logits([1]), 64 * 300**2, rtol=1e-5)
    with closing(Engine(open_vulkan("dot"), gated_model(1e20), 64)) as engine:
        with pytest.raises(ModelError, match="NaN or infinity"):
            engine.logits([1])
        with pytest.raises(ModelError, match="NaN or infinity"):
            next(engine.generate([1], Sampling(temperature=1.0), 2))
