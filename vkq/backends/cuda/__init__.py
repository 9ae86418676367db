"""NVIDIA GPUs through CUDA. NVRTC compiles the kernels, so no toolkit is needed."""

from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from vkq.backends.base import DeviceInfo
from vkq.errors import DeviceError
from vkq.extras import install_command

if TYPE_CHECKING:
    from vkq.backends.cuda.backend import CudaBackend
    from vkq.backends.cuda.gpu import Gpu

INSTALL = install_command("cuda")
_LIBRARIES = "nvidia-cuda-nvrtc", "nvidia-cublas"


def devices() -> list[DeviceInfo]:
    try:
        # PyTorch may have brought another major version, whose functions take other arguments.
        if not (found := version("cuda-bindings")).startswith("13."):
            raise DeviceError(f"cuda-bindings is {found}, and vkq needs 13: {INSTALL}")
        from vkq.backends.cuda.driver import list_gpus
    except ImportError as error:
        raise DeviceError(f"the CUDA extra is not installed ({error}): {INSTALL}") from error
    gpus = list_gpus()
    try:
        for library in _LIBRARIES:
            version(library)
    except PackageNotFoundError:  # a toolkit may supply it, so the backend can still be named
        note = f"{library} is not installed, so auto prefers Vulkan: {INSTALL}"
        return [replace(gpu, notes=(*gpu.notes, note)) for gpu in gpus]
    return gpus


def open_backend(device: int | str | None = None) -> "CudaBackend":
    opened = open_device(device)
    from vkq.backends.cuda.backend import CudaBackend

    return CudaBackend(opened)


def open_device(device: int | str | None = None) -> "Gpu":
    """Opens the GPU with this index, or this part of a name."""
    from vkq.backends import is_named

    named = [info for info in devices() if is_named(info, device)]
    if not named:
        raise DeviceError(f"no CUDA device matches {device!r}: `vkq devices` lists them")
    best = max(named, key=lambda info: info.usable)
    if not best.usable:
        raise DeviceError(f"{best.name} {best.notes[0]}")
    from vkq.backends.cuda.gpu import Gpu

    return Gpu(best.index)
