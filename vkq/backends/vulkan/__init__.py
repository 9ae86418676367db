"""GLSL kernels on Vulkan. Importing this fails with a DeviceError if there is no loader."""

from dataclasses import replace

from vkq.backends.base import DeviceInfo
from vkq.backends.spirv.profiles import held_to
from vkq.backends.vulkan import self_test
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.choices import Choices, with_choices
from vkq.backends.vulkan.physical import PhysicalDevice, physical_devices
from vkq.backends.vulkan.report import report
from vkq.errors import DeviceError


def devices() -> list[DeviceInfo]:
    return [_info(index, found) for index, found in enumerate(physical_devices())]


def _info(index: int, found: PhysicalDevice) -> DeviceInfo:
    used = as_used(found, None)
    verdict = self_test.remembered(used) or self_test.Verdict(used.capabilities, None)
    return DeviceInfo(
        backend="vulkan",
        index=index,
        name=found.name,
        is_gpu=found.capabilities.is_gpu,
        tiers=verdict.capabilities.tiers if found.usable else (),
        notes=(*found.notes, verdict.note) if verdict.note else found.notes,
        usable=found.usable,
    )


def find_device(device: int | str | None = None) -> PhysicalDevice:
    """The device with this index or part of a name. Of several, a discrete GPU comes first."""
    found = matching = physical_devices()
    if isinstance(device, int) or (device is not None and device.isdecimal()):
        matching = [one for index, one in enumerate(found) if index == int(device)]
    elif device is not None:
        matching = [one for one in found if device.lower() in one.name.lower()]
    if not matching:
        names = "; ".join(f"{index}: {one.name}" for index, one in enumerate(found))
        raise DeviceError(f"no Vulkan device matches {device!r}. There are: {names}")
    best = min(matching, key=lambda one: (not one.usable, one.rank))
    if not best.usable:
        raise DeviceError(f"{best.name} {' and '.join(best.notes)}")
    return best


def open_backend(
    device: int | str | None = None, profile: str | None = None, choices: Choices | None = None
) -> VulkanBackend:
    physical = as_used(find_device(device), profile, choices)
    return VulkanBackend(physical, self_test.trusted(physical))


def check(device: int, profile: str | None = None) -> tuple[list[str], str | None]:
    return report(as_used(find_device(device), profile))


def as_used(
    physical: PhysicalDevice, profile: str | None, choices: Choices | None = None
) -> PhysicalDevice:
    """The device under a profile; or with none, less what is known to be slow and is not chosen."""
    caps, choices = physical.capabilities, choices or Choices()
    if profile is not None:
        physical = replace(
            physical,
            name=f"{physical.name}, held to the {profile} profile",
            identity=f"{physical.identity}-{profile}",  # what is tuned under it stays with it
            capabilities=held_to(caps, profile),
        )
    elif not choices.matrix_units:
        slow = [feature for quirk in physical.quirks for feature in quirk.features]
        physical = replace(physical, capabilities=caps.without(*slow))
    return with_choices(physical, choices)
