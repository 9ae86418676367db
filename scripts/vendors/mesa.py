"""Unpacks Debian unstable's Mesa into build/mesa, and runs Python on one of its drivers.

Delete the folder to get a newer Mesa.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import debian

import vkq
from vendors.targets import MesaDriver, Target

HERE = Path(__file__).resolve().parent
FOLDER = debian.BUILD / "mesa"

_DRIVERS = ["libvulkan1", "mesa-drm-shim", "mesa-vulkan-drivers"]
_PACKAGES = {
    "amd64": _DRIVERS,
    "arm64": [*_DRIVERS, "python3", "python3-cffi-backend", "python3-numpy"],
}


def version(architecture: str) -> str:
    return debian.versions(_root(architecture))["mesa-vulkan-drivers"].rpartition("-")[0]


def python_on(target: Target) -> tuple[list[str], dict[str, str]]:
    """A command for Python with this GPU as its only Vulkan device, and its environment."""
    driver, root = target.driver, _root(target.driver.architecture)
    libraries = root / "usr/lib" / debian.TRIPLETS[driver.architecture]
    search = [libraries, libraries / "blas", libraries / "lapack"]
    # Unstable's libraries need its C library, and so its dynamic loader.
    options = ["--library-path", ":".join(map(str, search)), "--preload", _shim(driver, libraries)]
    modules = [Path(vkq.__file__).parents[1]]
    environment = {
        driver.variable: target.gpu,
        "VK_DRIVER_FILES": root / f"usr/share/vulkan/icd.d/{driver.manifest}_icd.json",
        "VK_LOADER_LAYERS_DISABLE": "~all~",
        "VKQ_VULKAN_LIBRARY": libraries / "libvulkan.so.1",
        "VKQ_CACHE": FOLDER / "cache",
        "DRIRC_CONFIGDIR": root / "usr/share/drirc.d",
        "MESA_SHADER_CACHE_DISABLE": "true",
        "OPENBLAS_NUM_THREADS": "1",
        "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER": "1",
    }
    if driver.architecture == "amd64":
        command = [libraries / "ld-linux-x86-64.so.2", *options, sys.executable]
    else:  # Debian's NumPy and cffi come first. The rest that the worker imports is pure Python.
        loader, python = libraries / "ld-linux-aarch64.so.1", root / "usr/bin/python3"
        command = [
            _alone("qemu-user") / "usr/bin/qemu-aarch64",
            "-cpu",
            "cortex-a76",
            loader,
            *options,
            python,
        ]
        modules += [root / "usr/lib/python3/dist-packages", Path(sysconfig.get_path("purelib"))]
        environment |= {"PYTHONHOME": root / "usr", "PYTHONPYCACHEPREFIX": FOLDER / "bytecode"}
    environment["PYTHONPATH"] = ":".join(map(str, modules))
    return list(map(str, command)), os.environ | {k: str(v) for k, v in environment.items()}


def _root(architecture: str) -> Path:
    packages = _PACKAGES[architecture]
    return debian.unpacked(FOLDER / architecture, *packages, architecture=architecture)


def _alone(package: str) -> Path:
    return debian.unpacked(FOLDER / package, package, alone=True)


def _shim(driver: MesaDriver, libraries: Path) -> Path:
    """Debian has no shim for Intel, so that one is ours."""
    if driver.shim != "i915":
        return libraries / f"lib{driver.shim}_noop_drm_shim.so"
    built, source = FOLDER / "libi915_shim.so", HERE / "i915_shim.c"
    if not built.exists() or built.stat().st_mtime < source.stat().st_mtime:
        headers = _alone("libdrm-dev") / "usr/include"
        includes = f"-I{headers}", f"-I{headers / 'libdrm'}"
        subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", built], check=True)
    return built
