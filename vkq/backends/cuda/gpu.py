"""One GPU: its memory, launches, graphs and clocks.

It works in the primary context, which PyTorch and CuPy use too. Streams are plain handles, and
where none is given the device's own is used.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from vkq.backends.cuda import driver
from vkq.backends.cuda.blas import Blas, Gemm
from vkq.backends.cuda.compiler import binaries
from vkq.backends.cuda.driver import call
from vkq.backends.cuda.launch import Kernel, Launch, Pointer

Work = Launch | Gemm
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_SET_DEPENDENCIES = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
_SHARED_LIMIT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_STATIC_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_EARLY = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_MAX_KEPT_BYTES = 1 << 20


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.name = index, driver.gpu_name(index)
        self.architecture = driver.architecture(index)
        self.processors = driver.attribute(index, "MULTIPROCESSOR_COUNT")
        self.shared_bytes = driver.attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.cache_bytes = driver.attribute(index, "L2_CACHE_SIZE")
        self.is_discrete = not driver.attribute(index, "INTEGRATED")
        self.identity = f"{self.name}, {self.processors}, {call(cu.cuDriverGetVersion)}"
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        self._functions: dict[Kernel, Any] = {}
        self._owned: dict[Any, Callable[[Any], Any]] = {}  # each thing, and what destroys it
        self._sources: list[np.ndarray] = []  # of copies that may still be queued
        self._kept_bytes = 0
        stream = self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.stream = int(self._own(stream, cu.cuStreamDestroy))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and afterwards leaves a caller's choice of GPU as it was."""
        call(cu.cuCtxPushCurrent, self._context)
        # Lets vkq allocate and load code while the caller captures a graph.
        mode = call(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        return int(self._call(cu.cuMemGetInfo)[0])

    def allocate(self, size: int) -> Pointer:
        at = Pointer(int(self._call(cu.cuMemAlloc, max(size, 1))))
        return self._own(at, lambda at: cu.cuMemFree(at.address))

    def allocate_on_host(self, size: int) -> tuple[Pointer, np.ndarray]:
        """Host memory that kernels can use, and its bytes."""
        address = int(self._call(cu.cuMemAllocHost, size))
        at = self._own(Pointer(address), lambda at: cu.cuMemFreeHost(at.address))
        return at, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def release(self, thing: Any) -> None:
        """Frees memory, a graph or an event. `close` releases whatever is left."""
        with self.current():
            self._owned.pop(thing)(thing)

    def write(self, at: Pointer, array: np.ndarray, stream: int | None = None) -> None:
        """Copies an array to the device. It may be changed as soon as this returns."""
        if not array.nbytes:
            return
        # The driver may read the source until the stream gets there. A step's few bytes are kept
        # until then, so that the host can run ahead. Anything larger is waited for.
        is_kept = stream is None and self._kept_bytes + array.nbytes <= _MAX_KEPT_BYTES
        source = np.array(array, order="C") if is_kept else np.ascontiguousarray(array)
        if is_kept:
            self._sources.append(source)
            self._kept_bytes += source.nbytes
        self._call(
            cu.cuMemcpyHtoDAsync, at.address, source.ctypes.data, source.nbytes, self._on(stream)
        )
        if not is_kept:
            self.wait(stream)

    def upload(self, array: np.ndarray, stream: int | None = None) -> Pointer:
        at = self.allocate(array.nbytes)
        self.write(at, array, stream)
        return at

    def read(self, at: Pointer, size: int, stream: int | None = None) -> np.ndarray:
        """Reads uint8 [size] from the device, once the stream's work is done."""
        out = np.empty(size, np.uint8)
        self._call(cu.cuMemcpyDtoHAsync, out.ctypes.data, at.address, size, self._on(stream))
        self.wait(stream)
        return out

    def fill(self, at: Pointer, size: int, byte: int = 0, stream: int | None = None) -> None:
        self._call(cu.cuMemsetD8Async, at.address, byte, size, self._on(stream))

    def copy(self, to: Pointer, source: Pointer, size: int, stream: int | None = None) -> None:
        self._call(cu.cuMemcpyDtoDAsync, to.address, source.address, size, self._on(stream))

    def wait(self, stream: int | None = None) -> None:
        self._call(cu.cuStreamSynchronize, self._on(stream))
        if stream is None:
            self._sources, self._kept_bytes = [], 0

    def settle(self) -> None:
        """Waits, before things are released. A failure was reported by the call that met it."""
        with self.current():
            cu.cuStreamSynchronize(self.stream)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        """Compiles side by side what `run` would compile one at a time."""
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
        if not new:
            return
        for kernel, code in zip(new, binaries(new, self.architecture), strict=True):
            module = self._own(self._call(cu.cuModuleLoadData, code), cu.cuModuleUnload)
            function = self._call(cu.cuModuleGetFunction, module, kernel.name.encode())
            static = self._call(cu.cuFuncGetAttribute, _STATIC_SHARED, function)
            self._call(cu.cuFuncSetAttribute, function, _SHARED_LIMIT, self.shared_bytes - static)
            self._functions[kernel] = function

    def run(self, work: Work, stream: int | None = None) -> None:
        """Queues a launch or a cuBLAS product."""
        with self.current():
            if isinstance(work, Gemm):
                self._blas.run(work, self._on(stream))
            else:
                self._launch(work, self._on(stream))

    def record(self, works: Sequence[Work], after: Sequence[Sequence[int]] | None = None) -> Any:
        """Records a graph. Each work follows those that `after` lists, or else the one before."""
        self.prepare(work.kernel for work in works if isinstance(work, Launch))
        with self.current():
            if any(isinstance(work, Gemm) for work in works):
                self._blas.use(self.stream)
            call(cu.cuStreamBeginCapture, self.stream, _RELAXED)
            try:
                self._capture(works, after)
            except BaseException:
                cu.cuStreamEndCapture(self.stream)
                raise
            graph = call(cu.cuStreamEndCapture, self.stream)
            try:
                return self._own(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)
            finally:
                cu.cuGraphDestroy(graph)

    def replay(self, graph: Any, stream: int | None = None) -> None:
        self._call(cu.cuGraphLaunch, graph, self._on(stream))

    def event(self) -> Any:
        return self._own(self._call(cu.cuEventCreate, 0), cu.cuEventDestroy)

    def mark(self, event: Any, stream: int | None = None) -> None:
        self._call(cu.cuEventRecord, event, self._on(stream))

    def wait_for(self, event: Any) -> None:
        self._call(cu.cuEventSynchronize, event)

    def seconds(self, graph: Any, repeats: int = 1) -> list[float]:
        """The GPU's time for each of some replays, which are queued back to back."""
        events = [self.event() for _ in range(repeats + 1)]
        for event in events:
            self.replay(graph)  # the first keeps the GPU busy while the others are queued
            self.mark(event)
        self.wait()
        pairs = pairwise(events)
        times = [self._call(cu.cuEventElapsedTime, start, end) / 1000 for start, end in pairs]
        for event in events:
            self.release(event)
        return times

    def close(self) -> None:
        if self._context is None:
            return
        self.settle()
        for thing in reversed([*self._owned]):
            self.release(thing)
        cu.cuDevicePrimaryCtxRelease(call(cu.cuDeviceGet, self.index))
        self._context = None

    @cached_property
    def _blas(self) -> Blas:
        return self._own(Blas(self.allocate), Blas.close)

    def _capture(self, works: Sequence[Work], after: Sequence[Sequence[int]] | None) -> None:
        def follow(indices: Iterable[int]) -> None:
            nodes = [node for index in indices for node in ends[index]]
            update = cu.cuStreamUpdateCaptureDependencies
            call(update, self.stream, nodes, None, len(nodes), _SET_DEPENDENCIES)

        ends: list[list[Any]] = []  # the last nodes of each work
        for index, work in enumerate(works):
            if after is not None and [*after[index]] != [index - 1]:
                follow(after[index])
            self.run(work)
            if after is not None:
                ends.append(call(cu.cuStreamGetCaptureInfo, self.stream)[3])
        if after is not None:
            follow(sorted({*range(len(works))}.difference(*after)))

    def _launch(self, launch: Launch, stream: int) -> None:
        self.prepare([launch.kernel])
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, cu.CUstream(stream)
        if launch.early and self.architecture >= 90:
            early = cu.CUlaunchAttribute()
            early.id, early.value.programmaticStreamSerializationAllowed = _EARLY, 1
            config.attrs, config.numAttrs = [early], 1
        addresses, _values = launch.parameters()
        function = self._functions[launch.kernel]
        call(cu.cuLaunchKernelEx, config, function, addresses.ctypes.data, 0)

    def _on(self, stream: int | None) -> int:
        return self.stream if stream is None else stream

    def _own(self, thing: Any, destroy: Callable[[Any], Any]) -> Any:
        self._owned[thing] = destroy
        return thing

    def _call(self, function: Any, *arguments: Any) -> Any:
        with self.current():
            return call(function, *arguments)
