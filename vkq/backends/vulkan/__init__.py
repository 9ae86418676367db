"""GLSL kernels on Vulkan. Importing this fails with a DeviceError if there is no loader."""

import logging
from contextlib import suppress

from vkq.backends.base import DeviceInfo
from vkq.backends.vulkan import self_test, timed_choices
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.choices import Choices, as_used
from vkq.backends.vulkan.physical import PhysicalDevice, physical_devices
from vkq.backends.vulkan.report import report
from vkq.errors import DeviceError, KernelError


def devices() -> list[DeviceInfo]:
    return [_info(index, found) for index, found in enumerate(physical_devices())]


def _info(index: int, found: PhysicalDevice) -> DeviceInfo:
    timing = timed_choices.remembered(found) if timed_choices.is_timed(found) else None
    default = as_used(found, None)
    verdict = self_test.remembered(default) or self_test.Verdict(default.capabilities)
    if timing and not verdict.note:
        timed = as_used(found, None, timing.choices)
        its = self_test.remembered(timed) or self_test.Verdict(timed.capabilities)
        verdict = verdict if its.note else its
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
    """A profile or explicit choices take the place of those that the device's timing made."""
    found = find_device(device)
    physical = as_used(found, profile, choices)
    verdict = self_test.trusted(physical)
    if profile is None and choices is None and not verdict.note and timed_choices.is_timed(found):
        timed = as_used(found, None, timed_choices.on_first_use(found).choices)
        # Winners may have been kept with the self-test off. The defaults are known to be sound.
        with suppress(KernelError):
            if timed != physical and not (its := self_test.trusted(timed)).note:
                physical, verdict = timed, its
    if verdict.note:
        logging.getLogger(__name__).warning("%s", verdict.note)
    backend = VulkanBackend(physical, verdict.capabilities)
    backend.kernels.distrust(verdict.broken)
    return backend


def check(device: int, profile: str | None = None) -> tuple[list[str], str | None]:
    found = find_device(device)
    lines, fault = report(as_used(found, profile))
    if profile is None and not fault and timed_choices.is_timed(found):
        lines += [f"timing, {line}" for line in timed_choices.afresh(found).lines]
    return lines, fault
