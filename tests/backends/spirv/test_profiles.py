"""What profiles and quirks take away, and that no step is planned beyond what is left."""

import itertools
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import vkq
from devices import EVERY_FEATURE, LARGE
from vkq.backends import open_backend
from vkq.backends.spirv.capabilities import TIER_FEATURES, Capabilities
from vkq.backends.spirv.limits import require_within, specialization
from vkq.backends.spirv.lowering import SpirvLowering
from vkq.backends.spirv.profiles import DEVICE_CLASSES, PROFILES, held_to
from vkq.backends.spirv.tasks import spirv_task
from vkq.backends.spirv.tiles import default_config
from vkq.backends.vulkan.loader import ffi
from vkq.backends.vulkan.quirks import Driver, quirks_of
from vkq.dispatch.model import DeviceModel
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.steps import StepRows
from vkq.dispatch.tasks import scratch
from vkq.errors import DeviceLimitError, InputError
from vkq.graph.state import CacheShape
from vkq.tools.random_weights import SHAPES, Recipe, head_recipe, random_model


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_grants_nothing(profile):
    floor = held_to(Capabilities(), profile)
    assert floor == Capabilities(flushes_halves=floor.flushes_halves, family=floor.family)
    assert held_to(replace(LARGE, subgroup=8), profile).subgroup == 8


def test_a_tier_keeps_the_limits_and_a_class_lowers_them():
    assert held_to(LARGE, "portable") == replace(LARGE, features=frozenset())
    pi = held_to(LARGE, "raspberry-pi-5")
    assert (pi.features, pi.threads, pi.shared_bytes) == (TIER_FEATURES["dot"], 256, 16 << 10)
    assert pi.binding_bytes == 128 << 20
    assert held_to(replace(LARGE, subgroup=128), "mali").features == {"integer_dot"}


def test_a_profile_means_vulkan_and_says_that_it_is_one(driver):
    enabled = []

    def create_device(real, physical, info, *rest):
        names = info.ppEnabledExtensionNames
        enabled.append({ffi.string(names[i]) for i in range(info.enabledExtensionCount)})
        return real(physical, info, *rest)

    driver.replaced["vkCreateDevice"] = create_device
    with (
        closing(open_backend("vulkan")) as plain,
        closing(open_backend(profile="portable")) as held,
    ):
        assert held.device == f"{plain.device}, held to the portable profile"
        assert held.physical.identity != plain.physical.identity  # what is tuned is kept apart
    assert b"VK_KHR_shader_integer_dot_product" in enabled[0]
    assert enabled[1] <= {b"VK_KHR_portability_subset"}


def test_matmul_takes_a_profile_and_bad_ones_are_refused():
    x, w = np.ones((1, 64), np.int8), vkq.pack(np.ones((3, 64), int), "binary")
    assert vkq.matmul(x, w, profile="android-baseline").tolist() == [[64] * 3]
    for profile in "pixel", ["mali"]:
        with pytest.raises(InputError, match="unknown profile.*raspberry-pi-5"):
            vkq.matmul(x, w, profile=profile)
    with pytest.raises(InputError, match="numpy backend has no profiles"):
        vkq.matmul(x, w, backend="numpy", profile="mali")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"constants": {"THREADS": 128}}, "128 threads"),
        ({"grid": (1, 65536, 1)}, "65536 workgroups"),
        ({"bindings": {"weights": scratch((128 << 20) + 4)}}, "bytes in a binding"),
        ({"bindings": {"weights": scratch(64).part(16, 4)}}, "aligned to 256"),
        ({"constants": {"THREADS": 64, "TOKENS": 33}}, "16904 bytes of shared memory"),
        ({"kernel": "decode_dot"}, "integer_dot"),
    ],
)
def test_a_task_past_a_limit_never_reaches_the_driver(driver, change, message):
    fields = {"kernel": "decode_popcount", "constants": {"THREADS": 64}, "grid": (1, 1, 1)}
    fields["bindings"] = {"weights": scratch(4)}
    task = spirv_task(**fields)
    with closing(open_backend(profile="android-baseline")) as backend:
        require_within(task, specialization(task, backend.capabilities), backend.capabilities)
        with pytest.raises(DeviceLimitError, match=message):
            backend.workspace().record([[spirv_task(**fields | change)]])
    assert not driver.calls["vkCreateShaderModule"]


@pytest.mark.parametrize("name, kv_bits", [("llama-8b", 16), ("smollm2-135m", 8)])
def test_real_shapes_are_planned_within_every_profile_at_any_subgroup_size(name, kv_bits):
    """Sizes above 16 cannot run on lavapipe, but their plans can be checked."""
    shape = replace(SHAPES[name], layers=1, vocabulary=2048)
    graph = random_model(shape, Recipe.named("mixed", 32), head_recipe(4), 4096)
    nowhere = SimpleNamespace(allocate=scratch, zeros=scratch, write=len)
    nowhere.upload = lambda arrays: scratch(sum(array.nbytes for array in arrays))
    loaded = SpirvLowering(
        nowhere, CacheShape(1, 4096, 64, kv_bits), Capabilities(), default_config
    )
    model = DeviceModel(graph, loaded)
    steps = [
        ("decode", StepRows(rows, far, rows, rows)) for rows in (1, 2, 8, 32) for far in (1, 4096)
    ]
    steps += [("body", StepRows(rows, 1024, 1, 1)) for rows in (16, 64, 1024)]
    for profile, size in itertools.product([*DEVICE_CLASSES, "matrix"], (4, 8, 16, 32, 64, 128)):
        caps = held_to(replace(LARGE, subgroup=size), profile)
        lowering = loaded.held_to(caps)
        for step in steps:
            waves = model.waves(lowering.step_key(*step, OverlapConfig()), scratch(4096), lowering)
            for task in itertools.chain(*waves):
                require_within(task, specialization(task, caps), caps)


@pytest.mark.parametrize(
    ("vendor", "kind", "details", "left"),
    [
        (0x10DE, 4, {"narrowest_subgroup": 32}, EVERY_FEATURE),
        (0x1002, 3, {}, EVERY_FEATURE),  # RADV claims only what is there
        (0x1002, 1, {}, TIER_FEATURES["dot"]),
        (0x1002, 1, {"fast_mixed_dot": True}, EVERY_FEATURE),
        (0x1002, 14, {}, {"integer_dot"}),
        (0x5143, 8, {}, {"integer_dot"}),
        (0x5143, 18, {}, EVERY_FEATURE),  # Turnip
        (0x8086, 6, {"narrowest_subgroup": 8}, TIER_FEATURES["dot"]),
        (0x8086, 6, {"narrowest_subgroup": 16}, EVERY_FEATURE),
    ],
)
def test_quirks_single_out_their_drivers(vendor, kind, details, left):
    quirks = quirks_of(Driver(vendor, "1.3", kind, **details), EVERY_FEATURE)
    assert EVERY_FEATURE.difference(*(quirk.features for quirk in quirks)) == left


def test_no_profile_brings_back_what_crashes_lavapipe():
    slow, broken = (quirks_of(Driver(0x10005, "1.4", 13, "", n), EVERY_FEATURE) for n in (8, 16))
    assert [quirk.only_slow for quirk in slow + broken] == [True, False]
