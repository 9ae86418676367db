"""NVIDIA GPUs through CUDA. NVRTC compiles the kernels, so no toolkit is needed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from vkq.backends.base import DeviceInfo
from vkq.errors import DeviceError

if TYPE_CHECKING:
    from vkq.backends.cuda.backend import CudaBackend
    from vkq.backends.cuda.device import Device

INSTALL = 'in a clone of vkq, pip install ".[cuda]"'


def devices() -> list[DeviceInfo]:
    if find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        raise DeviceError(f"the CUDA extra is not installed: {INSTALL}")
    from vkq.backends.cuda.driver import list_gpus

    return list_gpus()


def open_backend(device: int | str | None = None) -> "CudaBackend":
    opened = open_device(device)
    from vkq.backends.cuda.backend import CudaBackend

    return CudaBackend(opened)


def open_device(device: int | str | None = None) -> "Device":
    """`device` is an index or part of a name."""
    from vkq.backends import is_named

    named = [info for info in devices() if is_named(info, device)]
    if not named:
        raise DeviceError(f"no CUDA device matches {device!r}: `vkq devices` lists them")
    best = max(named, key=lambda info: info.usable)
    if not best.usable:
        raise DeviceError(f"{best.name} {best.notes[0]}")
    from vkq.backends.cuda.device import Device

    return Device(best.index)
