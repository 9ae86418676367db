"""Loads the Vulkan library, and turns its failures into errors that say what to do."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

from vkq.errors import LESS_MEMORY, DeviceError, DeviceLostError, DeviceMemoryError

_LINUX_PACKAGES = {
    "debian": "sudo apt install libvulkan1 mesa-vulkan-drivers",
    "ubuntu": "sudo apt install libvulkan1 mesa-vulkan-drivers",
    "fedora": "sudo dnf install vulkan-loader mesa-vulkan-drivers",
    "rhel": "sudo dnf install vulkan-loader mesa-vulkan-drivers",
    "arch": "sudo pacman -S vulkan-icd-loader, and vulkan-radeon or vulkan-intel",
    "suse": "sudo zypper install libvulkan1, and libvulkan_radeon or libvulkan_intel",
    "alpine": "apk add vulkan-loader, and mesa-vulkan-ati or mesa-vulkan-intel",
}
_FAILURES: dict[int, tuple[type[DeviceError], str]] = {
    -1: (DeviceMemoryError, f"the host is out of memory: {LESS_MEMORY}"),
    -2: (DeviceMemoryError, f"the device is out of memory: {LESS_MEMORY}"),
    -3: (DeviceError, "the driver could not start"),
    -4: (DeviceLostError, "the device was lost. If it happens again, try --profile portable"),
    -5: (DeviceMemoryError, f"the driver cannot map more memory: {LESS_MEMORY}"),
    -10: (DeviceMemoryError, "the driver allows no more allocations: close another model"),
}


def _is_android() -> bool:
    return hasattr(sys, "getandroidapilevel")


def install_advice() -> str:
    if sys.platform == "win32":
        return "install the current graphics driver from your GPU's maker"
    if sys.platform == "darwin":
        return "install them with: brew install vulkan-loader molten-vk"
    if _is_android():
        return (
            "in Termux: pkg install vulkan-loader-android, or for Adreno "
            "vulkan-loader-generic and mesa-vulkan-icd-freedreno"
        )
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    for system in [release.get("ID", ""), *release.get("ID_LIKE", "").split()]:
        if system in _LINUX_PACKAGES:
            return f"{_LINUX_PACKAGES[system]} (NVIDIA cards need NVIDIA's own driver)"
    return "install your system's Vulkan loader (libvulkan.so.1) and your GPU's Vulkan driver"


def library_names() -> list[str]:
    """Where the loader may be, best first."""
    if chosen := os.environ.get("VKQ_VULKAN_LIBRARY"):
        return [chosen]
    if sys.platform == "win32":
        return ["vulkan-1.dll"]
    if sys.platform == "darwin":  # dlopen looks in none of these. MoltenVK works with no loader.
        sdk = [f"{os.environ['VULKAN_SDK']}/lib/"] if os.environ.get("VULKAN_SDK") else []
        folders = ["", *sdk, "/opt/homebrew/lib/", "/usr/local/lib/", "/opt/local/lib/"]
        return [at + name for name in ("libvulkan.1.dylib", "libMoltenVK.dylib") for at in folders]
    system = ["/system/lib64/libvulkan.so"] if _is_android() else []
    return ["libvulkan.so.1", "libvulkan.so", *system]


class _Opener:
    """Stands in for the package's FFI while it is imported, since it tries only three names."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def dlopen(self, _: str) -> Any:
        for name in library_names():
            with suppress(OSError):
                return self._real.dlopen(name)
        if chosen := os.environ.get("VKQ_VULKAN_LIBRARY"):
            raise DeviceError(f"cannot load {chosen}: correct VKQ_VULKAN_LIBRARY, or unset it")
        raise DeviceError(f"the Vulkan loader is not installed: {install_advice()}")


@contextmanager
def _opening_our_way() -> Iterator[None]:
    if sys.maxsize < 2**32:  # the package declares Vulkan's 64-bit handles as pointers
        raise DeviceError("vkq's Vulkan backend needs a 64-bit Python: install one")
    package = None if "vulkan" in sys.modules else find_spec("vulkan")
    name = "vulkan._vulkancache"
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        yield
        return
    declarations: Any = module_from_spec(spec)
    spec.loader.exec_module(declarations)
    real, sys.modules[name] = declarations.ffi, declarations
    declarations.ffi = _Opener(real)
    try:
        yield
    finally:
        for module in filter(None, map(sys.modules.get, (name, "vulkan", "vulkan._vulkan"))):
            vars(module)["ffi"] = real


with _opening_our_way():
    import vulkan

# The package's structs are used, but its functions are called raw: its wrappers are slow, and
# some are missing or wrong.
vk: Any = vulkan
ffi: Any = vk.ffi
lib: Any = vk.lib
NULL = ffi.NULL


def check(result: int, action: str) -> None:
    if result < 0:
        kind, cause = _FAILURES.get(result, (DeviceError, f"Vulkan error {result}"))
        raise kind(f"cannot {action}: {cause}")


def create(kind: str, device: Any, info: Any) -> Any:
    """Calls vkCreate<kind>."""
    handle = ffi.new(f"Vk{kind}*")
    result = getattr(lib, f"vkCreate{kind}")(device, ffi.addressof(info), NULL, handle)
    check(result, f"create a Vulkan {kind}")
    return handle[0]


def listed(function: Any, kind: str, *arguments: Any, **initial: int) -> Any:
    """Calls a function that counts its results, and then fills them in. A failure gives none."""
    count = ffi.new("uint32_t*")
    if (function(*arguments, count, NULL) or 0) < 0:
        count[0] = 0
    items = ffi.new(f"{kind}[]", [initial] * count[0] if initial else count[0])
    if (function(*arguments, count, items) or 0) < 0:
        count[0] = 0
    # The second call may give fewer than the first promised.
    return items if count[0] == len(items) else ffi.new(f"{kind}[]", list(items)[: count[0]])


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))
