"""Which family a driver's GPU is of, and how a caller overrides what follows from that."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import vkq
from devices import VENDOR_GPUS
from vkq.backends import vulkan
from vkq.backends.spirv import families
from vkq.backends.vulkan import physical
from vkq.backends.vulkan.choices import Choices, offered, with_choices
from vkq.backends.vulkan.loader import NULL, ffi
from vkq.backends.vulkan.quirks import Driver, family_of, too_old
from vkq.errors import InputError
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

SIGNED, BOTH = {"fast_signed_dot": True}, {"fast_signed_dot": True, "fast_mixed_dot": True}


@pytest.mark.parametrize(
    ("vendor", "details", "name", "family"),
    [
        (0x10DE, BOTH, "NVIDIA H100", families.GENERAL),
        (0x1002, BOTH, "", families.RDNA3),
        (0x1002, SIGNED, "", families.RDNA2),
        (0x1002, {}, "", families.GCN),
        (0x8086, BOTH | {"narrowest_subgroup": 16}, "", families.XE2),
        (0x8086, BOTH | {"narrowest_subgroup": 8}, "", families.XE),
        (0x8086, {"narrowest_subgroup": 8}, "", families.GEN9),
        (0x5143, {}, "Turnip Adreno (TM) 618", families.OLD_ADRENO),
        (0x5143, {"fast_mixed_dot": True}, "Turnip Adreno (TM) 660", families.ADRENO),
        (0x5143, {}, "Adreno (TM) 830", families.ADRENO),
        (0x106B, {"kind": 14}, "Apple M1", families.APPLE),
        (0x10005, {"kind": 26}, "Apple M1 (G13G A0)", families.APPLE),
        (0x13B5, SIGNED, "", families.MALI),
        (0x1010, SIGNED, "", replace(families.UNKNOWN, signed_dot=True)),
    ],
)
def test_drivers_are_sorted_into_families(vendor, details, name, family):
    assert family_of(Driver(vendor, "1.3", **details), name) == family


def test_only_an_old_moltenvk_is_refused():
    names = "MoltenVK 1.2.11", "MoltenVK 1.3.0", "MoltenVK 1.10.0"
    assert [bool(too_old(Driver(0x106B, "1.2", 14, name))) for name in names] == [1, 0, 0]
    assert not too_old(Driver(0x10005, "1.2", 13, "llvmpipe 1.2"))


def kernels_of_a_product(backend):
    values = np.random.default_rng(0).choice([-1, 1], (40, 128))
    x = np.arange(128, dtype=np.float32)[None]  # its scale is 1, so rounding loses nothing
    layer = Projection("w", vkq.pack(values, scales=1.0), InputTransform())
    np.testing.assert_allclose(backend.project(x, layer), x @ values.T, atol=1e-3)
    return [kernel.name for kernel in backend.kernels.asked_for]


def test_each_product_can_be_chosen():
    kernels = {}
    for product in offered(vulkan.find_device())["product"]:
        with closing(vulkan.open_backend(choices=Choices(product))) as backend:
            kernels[product] = kernels_of_a_product(backend), backend.capabilities.family.signed_dot
    assert kernels["popcount"][0] == ["decode_fused_popcount"]
    assert kernels["mixed_dot"] == (["decode_fused"], False)
    assert kernels["signed_dot"] == (["decode_fused"], True)


def test_a_wider_subgroup_leaves_each_thread_fewer_registers():
    iris = replace(
        vulkan.find_device(),
        capabilities=VENDOR_GPUS["iris-xe"],
        threads_by_subgroup={8: 512, 16: 1024},
        timestamp_bits_by_queue={0: 36, 3: 0},
    )
    chosen = with_choices(iris, Choices(subgroup=16, queue_family=3))
    assert (chosen.capabilities.subgroup, chosen.capabilities.family.registers) == (16, 64)
    assert (chosen.queue_family, chosen.timestamp_bits) == (3, 0)
    for bad in Choices(subgroup=32), Choices(queue_family=1), Choices(matrix_units=True):
        with pytest.raises(InputError, match="has no .*: use one of"):
            with_choices(iris, bad)


def test_a_driver_that_cannot_be_asked_for_a_size_keeps_its_subgroups(driver, monkeypatch):
    """As on every Mac, and on AMD's GPUs before RDNA."""
    query, asked = physical._query, []

    def with_no_stages(handle, struct):
        answer = query(handle, struct)
        if struct == "SubgroupSizeControlProperties":
            answer.requiredSubgroupSizeStages = 0
        return answer

    def compile_pipeline(real, *arguments):
        asked.append(ffi.cast("void*", arguments[3].stage.pNext) != NULL)
        return real(*arguments)

    monkeypatch.setattr(physical, "_query", with_no_stages)
    driver.replaced["vkCreateComputePipelines"] = compile_pipeline
    with closing(vulkan.VulkanBackend(physical._describe(vulkan.find_device().handle))) as backend:
        assert kernels_of_a_product(backend) == ["decode_fused"] and asked == [False]
