"""The portable kernels through Kompute, which numbers devices as Vulkan does."""

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vkq.backends.base import DeviceInfo
from vkq.errors import DeviceError
from vkq.extras import install_command

if TYPE_CHECKING:
    from vkq.backends.kompute.backend import KomputeBackend


def devices() -> list[DeviceInfo]:
    _require_kp()
    from vkq.backends import vulkan

    return [
        replace(one, backend="kompute", tiers=one.tiers[:1], notes=() if one.usable else one.notes)
        for one in vulkan.devices()
    ]


def open_backend(device: int | str | None = None) -> "KomputeBackend":
    _require_kp()
    from vkq.backends.kompute.backend import KomputeBackend
    from vkq.backends.vulkan import find_device, physical_devices

    found = find_device(device)
    return KomputeBackend(physical_devices().index(found), found.capabilities.up_to("portable"))


def _require_kp() -> None:
    if find_spec("kp") is None:
        raise DeviceError(
            f"Kompute is not installed: {install_command('kompute')}. "
            "It builds from source, with what docs/guides/backends.md lists"
        )
