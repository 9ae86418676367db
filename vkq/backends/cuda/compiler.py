"""Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from cuda.bindings import nvrtc

from vkq.backends.cuda import INSTALL
from vkq.backends.cuda.launch import SOURCES, Kernel
from vkq.errors import DeviceError
from vkq.files import atomic_write, cache_dir

_DIGEST_BYTES = 32


def binary(kernel: Kernel, architecture: int) -> bytes:
    """The kernel's machine code. `architecture` is 90 for sm_90."""
    key = hashlib.sha256(repr((fingerprint(), kernel, architecture)).encode()).hexdigest()
    path = cache_dir() / "cuda" / f"{kernel.name}-{key[:32]}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = _compile(kernel, architecture)
    with suppress(OSError), atomic_write(path) as file:  # a read-only cache only costs time
        file.write(hashlib.sha256(code).digest() + code)
    return code


def binaries(kernels: Iterable[Kernel], architecture: int) -> list[bytes]:
    fingerprint()  # loads NVRTC, before the threads race to
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda kernel: binary(kernel, architecture), kernels))


@cache
def fingerprint() -> str:
    """A digest of the compiler and all the sources."""
    try:
        version = nvrtc.nvrtcVersion()[1:]
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC is not installed: {INSTALL}") from error
    texts = [path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))]
    return hashlib.sha256(repr((version, texts)).encode()).hexdigest()


def _compile(kernel: Kernel, architecture: int) -> bytes:
    path = SOURCES / f"{kernel.name}.cu"
    # Hopper's warpgroup instructions exist only in its own target.
    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"
    options = [f"-arch={target}", "-std=c++17", f"-I{SOURCES}", *kernel.defines]
    _, program = nvrtc.nvrtcCreateProgram(path.read_bytes(), path.name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            said = log.rstrip(b"\0").decode(errors="replace").strip()
            raise DeviceError(f"NVRTC cannot build {kernel} for {target}: {said}")
        code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)
