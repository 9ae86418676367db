"""Opens the backend of a benchmark, and refuses one that the benchmark cannot time."""

from typing import TYPE_CHECKING, cast

from vkq.backends import choose_backend, open_backend
from vkq.cli.terminal import note
from vkq.errors import InputError

if TYPE_CHECKING:
    from vkq.backends.cuda.backend import CudaBackend
    from vkq.backends.vulkan import VulkanBackend


def open_vulkan(backend: str, device: int | str | None, profile: str | None) -> "VulkanBackend":
    if backend not in ("auto", "vulkan"):
        raise InputError(f"the {backend} backend cannot be timed this way: use --backend vulkan")
    opened = cast("VulkanBackend", open_backend("vulkan", device, profile))
    note(f"Backend: vulkan on {opened.device}")
    return opened


def open_timed(
    backend: str, device: int | str | None, profile: str | None
) -> "VulkanBackend | CudaBackend":
    """A backend whose single matmuls can be timed."""
    if backend not in ("auto", "vulkan", "cuda"):
        raise InputError(f"the {backend} backend cannot be timed: use --backend vulkan or cuda")
    if (choose_backend(device) if backend == "auto" and not profile else backend) != "cuda":
        return open_vulkan(backend, device, profile)
    opened = cast("CudaBackend", open_backend("cuda", device, profile))
    note(f"Backend: cuda on {opened.device}")
    return opened
