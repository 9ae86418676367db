"""A CUDA device on the CPU, so that the kernels' results are checked where there is no GPU.

g++ compiles each kernel against stand-ins for CUDA and PTX. A misaligned access stops the process,
and so does one past the end of an allocation.
"""

import ctypes
import hashlib
import mmap
import os
import platform
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from vkq.backends.cuda.blas import Gemm
from vkq.backends.cuda.launch import SOURCES, Pointer
from vkq.files import cache_dir

HERE = Path(__file__).parent
COMPILE = [
    *("g++", "-std=c++17", "-O1", "-w", "-pipe", "-shared", "-fPIC", "-fwrapv", "-fno-gnu-unique"),
    *("-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    *("-U_FORTIFY_SOURCE", "-fno-exceptions"),
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
]
FAULTS = {
    1: "a warp's lanes parted ways",
    2: "shared memory was overrun",
    3: "no thread waited for the kernel before",
}
LIBC = ctypes.CDLL(None)


@cache
def _workshop():
    """A folder with the kernels and the stand-ins, and the library that runs a grid."""
    files = {path.name: path for path in [*SOURCES.iterdir(), *HERE.glob("*.[ch]*")]}
    digest = hashlib.sha256(b"".join(files[name].read_bytes() for name in sorted(files)))
    # Parallel test workers share a folder, and so what each has compiled.
    root = Path(os.environ.get("VKQ_EMULATOR_CACHE") or cache_dir())
    folder = root / f"emulator-{digest.hexdigest()[:16]}"
    own = folder / str(os.getpid())
    own.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        shutil.copy(path, own / name)
    library = _build(own, "threads", '#include "threads.cpp"', ["-O2"])
    return own, ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _build(folder, name, source, options):
    built = folder.parent / f"{name}-{hashlib.sha256(repr(options).encode()).hexdigest()[:16]}.so"
    if not built.exists():
        command = [*COMPILE, *options, f"-I{folder}", "-xc++", "-", "-o", folder / built.name]
        command += ["-nodefaultlibs", "-lgcc"]  # Python has loaded the rest, which is slow to link
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        (folder / built.name).replace(built)
    return built


@cache
def _entry(kernel):
    name = kernel.name
    source = f'#include "{name}.cu"\nextern "C" void entry(void** p) {{ call_with({name}, p); }}'
    return ctypes.CDLL(str(_build(_workshop()[0], name, source, kernel.defines))).entry


def _array(at, dtype, *shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(at.address), dtype).reshape(shape)


class EmulatedDevice:
    """Has the methods of `vkq.backends.cuda.gpu.Gpu`. Work is done as it is queued."""

    index, name, identity, stream = 0, "emulator", "emulator", 1
    architecture, shared_bytes, cache_bytes = 89, 99 << 10, 1 << 20
    is_discrete = True

    def __init__(self, processors=4):
        self.processors, self.owned = processors, {}

    def free_bytes(self):
        return 1 << 30

    def allocate(self, size):
        """It is full of NaN, and ends at a page that cannot be touched."""
        size = -(-max(size, 1) // 16) * 16
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = mmap.mmap(-1, room + mmap.PAGESIZE)
        end = np.frombuffer(memory, np.uint8).ctypes.data + room
        LIBC.mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0)
        self.owned[at := Pointer(end - size)] = memory
        self.fill(at, size, 0xFF)
        return at

    def allocate_on_host(self, size):
        at = self.allocate(size)
        return at, _array(at, np.uint8, size)

    def release(self, thing):
        del self.owned[thing]

    def write(self, at, array, stream=None):
        _array(at, array.dtype, *array.shape)[...] = array

    def upload(self, array, stream=None):
        self.write(at := self.allocate(array.nbytes), array)
        return at

    def read(self, at, size, stream=None):
        return _array(at, np.uint8, size).copy()

    def fill(self, at, size, byte=0, stream=None):
        ctypes.memset(at.address, byte, size)

    def copy(self, to, source, size, stream=None):
        ctypes.memmove(to.address, source.address, size)

    def prepare(self, kernels):
        _workshop()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_entry, set(kernels)))

    def run(self, work, stream=None):
        if isinstance(work, Gemm):
            _multiply(work)
            return
        assert work.shared_bytes <= self.shared_bytes
        assert work.threads in range(32, 1025, 32) and min(work.blocks) > 0
        assert max(work.blocks[1:]) < 1 << 16
        addresses, _values = work.parameters()
        parameters, grid = ctypes.c_void_p(addresses.ctypes.data), (ctypes.c_uint * 3)(*work.blocks)
        run_grid = ctypes.PYFUNCTYPE(ctypes.c_int)(("run_grid", _workshop()[1]))  # keeps the GIL
        fault = run_grid(_entry(work.kernel), parameters, grid, work.threads, work.shared_bytes)
        harmless = fault == 3 and not work.early
        assert not fault or harmless, f"{FAULTS[fault]} in {work.kernel}"

    def record(self, works, after=None):
        """It runs the latest work that is ready, so that a missing edge shows."""
        self.prepare(work.kernel for work in works if not isinstance(work, Gemm))
        order = {} if after else dict(enumerate(works))
        while len(order) < len(works):
            ready = (i for i, edges in enumerate(after) if all(edge in order for edge in edges))
            index = max(i for i in ready if i not in order)
            order[index] = works[index]
        self.owned[graph := object()] = list(order.values())
        return graph

    def replay(self, graph, stream=None):
        for work in self.owned[graph]:
            self.run(work)

    def event(self):
        self.owned[event := object()] = None
        return event

    def seconds(self, graph, repeats=1):
        start = time.perf_counter()
        self.replay(graph)
        return [time.perf_counter() - start] * repeats

    def wait(self, *arguments):
        """Nothing is ever under way."""

    settle = mark = wait_for = wait

    def close(self):
        self.owned.clear()


def _multiply(gemm):
    kind = {"fp16": np.float16, "int8": np.int8}.get(gemm.precision, np.float32)

    def operand(at, rows, columns, transposed):
        stored = _array(at, kind, rows * columns).astype(np.float64)
        return stored.reshape(columns, rows).T if transposed else stored.reshape(rows, columns)

    sums = np.int32 if kind is np.int8 else np.float16 if gemm.half_out else np.float32
    out = _array(gemm.out, sums, gemm.m, gemm.n)
    with np.errstate(all="ignore"):
        a = operand(gemm.a, gemm.m, gemm.k, gemm.transpose_a)
        out[...] = a @ operand(gemm.b, gemm.k, gemm.n, gemm.transpose_b)
