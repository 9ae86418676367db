"""Calls to the CUDA driver, whose failures become vkq's errors."""

from typing import Any

from cuda.bindings import driver as cu

from vkq.backends.base import DeviceInfo
from vkq.errors import AFTER_FORK, LESS_MEMORY, DeviceError, DeviceMemoryError, DeviceTimeoutError

OLDEST_ARCHITECTURE = 80
_OLDEST_DRIVER = 13000
_GET_DRIVER = "install version 580 or later (on Ubuntu, sudo apt install nvidia-driver-580)"
_ERRORS = {
    "CUDA_ERROR_OUT_OF_MEMORY": (DeviceMemoryError, f": {LESS_MEMORY}"),
    "CUDA_ERROR_LAUNCH_TIMEOUT": (DeviceTimeoutError, ": use the vulkan backend on a display GPU"),
    "CUDA_ERROR_NOT_INITIALIZED": (DeviceError, f", as it does after a fork: {AFTER_FORK}"),
    "CUDA_ERROR_NO_DEVICE": (DeviceError, ": check nvidia-smi and CUDA_VISIBLE_DEVICES"),
}


def call(function: Any, *arguments: Any) -> Any:
    """Calls the driver. Returns what it gives besides its status: nothing, one value or a tuple."""
    status, *values = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        kind, cure = _ERRORS.get(status.name, (DeviceError, ""))
        raise kind(f"{function.__name__} failed with {status.name}{cure}")
    return values[0] if len(values) == 1 else tuple(values)


def attribute(index: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, which, call(cu.cuDeviceGet, index)))


def architecture(index: int) -> int:
    """The GPU's compute capability: 90 for sm_90."""
    major, minor = (attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def gpu_name(index: int) -> str:
    return str(call(cu.cuDeviceGetName, 256, call(cu.cuDeviceGet, index)).split(b"\0")[0], "utf-8")


def list_gpus() -> list[DeviceInfo]:
    try:
        version = call(cu.cuDriverGetVersion)
    except (RuntimeError, OSError) as error:  # the bindings could not load libcuda
        raise DeviceError(f"no NVIDIA driver: {_GET_DRIVER}") from error
    if version < _OLDEST_DRIVER:
        raise DeviceError(f"the NVIDIA driver is older than CUDA 13: {_GET_DRIVER}")
    call(cu.cuInit, 0)
    return [_describe(index) for index in range(call(cu.cuDeviceGetCount))]


def _describe(index: int) -> DeviceInfo:
    name, found = gpu_name(index), architecture(index)
    if found < OLDEST_ARCHITECTURE:
        why = f"is sm_{found}, and CUDA needs sm_{OLDEST_ARCHITECTURE}: use the vulkan backend"
        return DeviceInfo("cuda", index, name, is_gpu=True, notes=(why,), usable=False)
    return DeviceInfo("cuda", index, name, is_gpu=True, tiers=(f"sm_{found}",))
