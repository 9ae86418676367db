"""Finds devices and opens backends. A backend is imported only when it is asked for."""

import importlib
import logging
from importlib.metadata import entry_points
from types import ModuleType
from typing import TYPE_CHECKING

from vkq.backends.spirv.profiles import check_profile
from vkq.errors import DeviceError, InputError

if TYPE_CHECKING:
    from vkq.backends.base import Backend, DeviceInfo

# Unless CUDA is ready, `auto` looks for a GPU in this order, and then in plugins.
_OWN = "vulkan", "cuda", "kompute", "numpy"


def _registered() -> dict[str, str]:
    """The module of each backend. It has `open_backend(device)` and `devices()`."""
    found = {entry.name: entry.module for entry in entry_points(group="vkq.backends")}
    # A checkout that was never installed has no entry points.
    return {name: found.pop(name, f"vkq.backends.{name}") for name in _OWN} | found


BACKENDS = _registered()
_WITHOUT_GPU = "numpy"  # faster than a software Vulkan driver
_WITH_PROFILES = "vulkan"
_FASTEST = "cuda"


def open_backend(
    name: str = "auto", device: int | str | None = None, profile: str | None = None
) -> "Backend":
    """Opens a backend on a device, given by index or part of its name.

    One that is asked for by name runs or fails.
    """
    check_choice(name, device, profile)
    backend: Backend
    if profile is not None:
        backend = _module(_WITH_PROFILES).open_backend(device, profile)
        return backend
    chosen = choose_backend(device) if name == "auto" else name
    try:
        backend = _module(chosen).open_backend(device)
    except DeviceError as error:
        if name != "auto" or not (other := instead_of(chosen, device, error)):
            raise
        backend = _module(other).open_backend(device)
    return backend


def instead_of(failed: str, device: int | str | None, error: DeviceError) -> str | None:
    """The backend that `auto` goes on to, if it failed on CUDA and had passed over another."""
    if failed != _FASTEST or (other := choose_backend(device, cuda_first=False)) == failed:
        return None
    logging.getLogger("vkq").warning("using %s, since CUDA failed: %s", other, error)
    return other


def check_choice(name: object, device: object, profile: object = None) -> None:
    if not isinstance(name, str) or name not in ("auto", *BACKENDS):
        raise InputError(f"unknown backend {name!r}: use auto, {', '.join(BACKENDS)}")
    if isinstance(device, bool) or not isinstance(device, int | str | None):
        raise InputError(f"device must be an index or part of a name, not {device!r}")
    if profile is not None:
        check_profile(profile)
        if name not in ("auto", _WITH_PROFILES):
            raise InputError(f"the {name} backend has no profiles: use the vulkan backend")


def list_devices() -> "list[DeviceInfo]":
    """Every backend's devices. One that cannot start gives an unusable entry that says why."""
    return [info for name in BACKENDS for info in _devices_of(name)]


def check_device(info: "DeviceInfo", profile: str | None = None) -> tuple[list[str], str | None]:
    """Tests a device now. Returns the lines of a report, and what failed, if anything did."""
    arguments = (profile,) if info.backend == _WITH_PROFILES else ()
    try:
        module = _module(info.backend)
        if not hasattr(module, "check"):
            from vkq.backends.check import wrong_matmul

            return [], wrong_matmul(module.open_backend(info.index))
        lines, fault = module.check(info.index, *arguments)
    except DeviceError as error:
        return [], str(error)
    return lines, fault


def is_named(info: "DeviceInfo", device: int | str | None) -> bool:
    if isinstance(device, str):
        return device.lower() in info.name.lower()
    return device is None or device == info.index


def choose_backend(device: int | str | None, cuda_first: bool = True) -> str:
    """The name of the backend that `auto` stands for on this machine.

    A device is looked up in Vulkan's list first, since CUDA numbers the GPUs differently.
    """
    gpus = _devices_of(_FASTEST) if cuda_first and device is None and _FASTEST in BACKENDS else []
    if any(info.usable and not info.notes for info in gpus):
        return _FASTEST
    candidates = []
    for name in BACKENDS:  # one at a time, as starting a driver is slow
        candidates += [info for info in _devices_of(name) if info.usable and is_named(info, device)]
        if any(info.is_gpu for info in candidates):
            break
    if not candidates:
        raise DeviceError(f"no usable device matches {device!r}: `vkq devices` lists them")
    return min(candidates, key=lambda info: (not info.is_gpu, info.backend != _WITHOUT_GPU)).backend


def _devices_of(name: str) -> "list[DeviceInfo]":
    from vkq.backends.base import DeviceInfo

    try:
        return list(_module(name).devices())
    except DeviceError as error:
        return [DeviceInfo(name, -1, "", is_gpu=False, notes=(str(error),), usable=False)]


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(BACKENDS[name])
    except DeviceError:
        raise
    except Exception as error:  # one broken plugin must not hide the other backends
        raise DeviceError(f"the {name} backend cannot start ({error}): reinstall it") from error
