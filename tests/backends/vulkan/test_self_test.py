"""Drivers that refuse kernels, or get them wrong."""

import json
import struct
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import vkq
from environment import ON_GPU
from faulty_driver import DEVICE_LOST, UNKNOWN, tiny_tokens
from vkq.backends import list_devices, vulkan
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.vulkan import open_backend, probes, self_test
from vkq.backends.vulkan.fallback import DISPATCH_BASE
from vkq.backends.vulkan.loader import ffi
from vkq.backends.vulkan.op_probes import OP_PROBES
from vkq.cli import main
from vkq.errors import KernelError
from vkq.weights.transform import INT8

pytestmark = pytest.mark.skipif(ON_GPU, reason="the faults are made for lavapipe's kernels")
DOT = {"integer_dot", "subgroups"}


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    monkeypatch.delenv("VKQ_SELF_TEST")
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))


@pytest.fixture
def only(monkeypatch):
    """Keeps to the named probes. The tests that do without this run all, on each kind of kernel."""
    every = probes.probes

    def keep(*names):
        def kept(backend):
            with closing(every(backend)) as each:
                yield from (probe for probe in each if probe[0] in names)

        monkeypatch.setattr(probes, "probes", kept)

    return keep


def trusted(profile=None):
    with closing(open_backend(profile=profile)) as backend:
        return backend.capabilities


def refuse(*_):
    return UNKNOWN


def miscompile(kernel, constant, value):
    """The driver builds the kernel with another value for one of its constants."""

    def replacement(real, *arguments):
        given = arguments[3].stage.pSpecializationInfo
        data = bytearray(ffi.buffer(given.pData, given.dataSize))
        for entry in given.pMapEntries[0 : given.mapEntryCount]:
            if entry.constantID == pipeline(kernel).constants[constant]:
                struct.pack_into("<I", data, entry.offset, value)
        given.pData = kept = ffi.from_buffer(data)
        return real(*arguments) if kept else None

    return replacement


def test_a_sound_driver_is_tested_once_for_each_set_of_shaders(
    first_use, driver, caplog, monkeypatch, tmp_path
):
    assert trusted().features == DOT
    assert driver.calls["vkQueueSubmit"] and not caplog.messages and not driver.leaked
    driver.calls.clear()
    assert trusted().features == DOT
    assert not driver.calls["vkQueueSubmit"]

    physical, (path,) = vulkan.as_used(vulkan.find_device(), None), tmp_path.glob("checked/*")
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "modules_digest", lambda: "other shaders")
        assert self_test.remembered(physical) is None
    for damage in "", "[]", '{"failures": [1]}', '{"failures": [["no", ""]], "broken": {}}':
        path.write_text(damage)
        assert self_test.remembered(physical) is None


def test_a_kernel_that_does_not_compile_gives_way_and_that_is_remembered(first_use, driver, caplog):
    driver.on_compiling("decode_fused", refuse)
    assert trusted().features == {"integer_dot"}
    (line,) = caplog.messages
    assert "decode_fused does not compile" in line and "without subgroup operations" in line
    driver.replaced.clear()
    assert trusted().features == {"integer_dot"}
    assert line in list_devices()[0].notes


def test_a_wrong_kernel_gives_way_and_is_in_the_report(first_use, driver):
    driver.on_compiling("prefill_dot", miscompile("prefill_dot", "SCALES", 0))
    done = CliRunner().invoke(main, ["devices", "--check", "--device", "llvm", "--json"])
    assert done.exit_code == 1
    (device,) = json.loads(done.stdout)["devices"]
    assert device["check"] == "failed: prefill_dot gives wrong results"
    report = "\n".join(device["report"])
    assert "Mesa" in report and "portable tier, sampling: ok" in report
    assert "dot tier, scaled matmul, M = 16: FAILED" in report
    assert trusted().tiers == ("portable",)


@pytest.mark.parametrize(
    ("size", "kernel"), [(4, "attention_subgroup"), (4, "subgroup_size"), (64, "subgroup_size")]
)
def test_a_false_subgroup_size_is_found_out(
    first_use, driver, monkeypatch, caplog, only, size, kernel
):
    """Larger subgroups than there are would crash most kernels, so their size is probed first."""
    only("embedding and prefill", *["subgroup size"] * (kernel == "subgroup_size"))
    real_device = vulkan.find_device()
    claimed = replace(real_device.capabilities, subgroup=size)
    liar = replace(real_device, capabilities=claimed)
    monkeypatch.setattr(vulkan, "find_device", lambda _: liar)

    def ignore_the_size(real, *arguments):
        arguments[3].stage.pNext = ffi.NULL
        return real(*arguments)

    driver.replaced["vkCreateComputePipelines"] = ignore_the_size
    assert trusted().features == {"integer_dot"}
    assert f"{kernel} gives wrong results" in caplog.text


def test_a_driver_that_ignores_the_base_of_a_dispatch_gets_whole_ones(first_use, driver, only):
    def from_zero(real, commands, *box):
        return real(commands, 0, 0, 0, *box[3:])

    only("exact matmul, M = 130", DISPATCH_BASE)
    driver.replaced["vkCmdDispatchBase"] = from_zero
    caps = trusted()
    assert caps.features == DOT and not caps.dispatch_base


def test_a_kernel_that_loses_the_device_gives_way(first_use, driver, caplog, only):
    only("scaled matmul, M = 1")
    driver.fail("vkQueueSubmit", DEVICE_LOST, at=2)  # the first clears a buffer
    assert trusted().features == {"integer_dot"}
    assert "decode_fused loses the device" in caplog.text


@pytest.mark.parametrize(
    ("kernel", "constant", "probe"),
    [("embed", "ROTATE", "embedding"), ("attention_combine", "SPLITS", "far")],
)
def test_the_probes_see_other_families_of_kernel(driver, only, kernel, constant, probe):
    only("embedding and prefill", "decode", "decode far into the context")
    physical = vulkan.as_used(vulkan.find_device(), None)
    driver.on_compiling(kernel, miscompile(kernel, constant, constant == "SPLITS"))
    last = self_test.run_probes(physical, physical.capabilities)[-1]
    assert last.failure and probe in last.probe and kernel in last.kernels


def test_a_wrong_kernel_that_few_models_use_stops_only_those(first_use, driver, caplog, only):
    only("elementwise ops", "RoPE", "the delta rule")
    driver.on_compiling("rope", miscompile("rope", "THREADS", 1))
    for _ in range(2):  # the second time from the stored result
        with closing(open_backend()) as backend:
            assert backend.capabilities == vulkan.as_used(vulkan.find_device(), None).capabilities
            assert OP_PROBES["the delta rule"](backend)
            with pytest.raises(KernelError, match="rope gives wrong results"):
                OP_PROBES["RoPE"](backend)
        driver.replaced.clear()
    assert "vkq does without rope" in caplog.text


def test_a_wrong_kernel_that_few_models_use_gives_way_to_its_portable_twin(first_use, driver, only):
    only("elementwise ops", "the delta rule")
    driver.on_compiling("gated_delta_subgroup", miscompile("gated_delta_subgroup", "THREADS", 8))
    with closing(open_backend()) as backend:
        assert backend.capabilities.features == DOT and OP_PROBES["the delta rule"](backend)
        assert pipeline("gated_delta") in backend.kernels.asked_for


def test_with_no_kernel_left_the_error_names_driver_and_kernel(first_use, driver, tmp_path):
    driver.replaced["vkCreateComputePipelines"] = refuse
    with pytest.raises(KernelError, match="prepare does not compile.*llvmpipe.*Mesa.*numpy"):
        open_backend()
    assert not driver.leaked and not list(tmp_path.glob("checked/*"))


@pytest.fixture(scope="module")
def wanted():
    return tiny_tokens()


@pytest.mark.parametrize("result", [UNKNOWN, 0, 5])  # some report success, or VK_INCOMPLETE
def test_a_specialization_that_fails_later_gives_way_with_one_line(wanted, driver, caplog, result):
    driver.on_compiling("decode_fused", lambda *_: result)
    assert tiny_tokens() == wanted
    (line,) = caplog.messages
    assert "decode_fused does not compile" in line

    driver.on_compiling("decode_dot", lambda *_: result)
    with closing(open_backend()) as backend:
        ones = vkq.pack(np.ones((3, 64), int), "binary")
        assert backend.multiply(np.ones((1, 64), np.int8), INT8, ones).tolist() == [[64] * 3]
    assert not driver.leaked
