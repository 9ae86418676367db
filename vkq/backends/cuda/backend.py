"""The CUDA backend."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from vkq.backends.base import CacheShape, DispatchOrder
from vkq.backends.cuda.arrays import View
from vkq.backends.cuda.device import CudaDevice
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.matmul import Chooser
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.repack import CudaRepacker
from vkq.backends.cuda.resident import ResidentMatmuls
from vkq.backends.cuda.standalone import StandaloneMatmul
from vkq.backends.cuda.tuned import TunedPlans
from vkq.backends.host_memory import device_memory_setting, pinnable_on_host
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.placement import FreeMemory, place
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.steps import MAX_ROWS
from vkq.errors import DeviceError
from vkq.graph.graph import Graph
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8


class CudaBackend:
    name = "cuda"
    takes_drafters = True
    ring_rows = MAX_ROWS

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.device = gpu, gpu.name
        self.choose: Chooser = TunedPlans(gpu).choose
        self._lock = threading.RLock()  # the stream takes one thread's work at a time
        self._models: list[CudaDevice] = []
        self._resident = ResidentMatmuls(gpu)
        self._closed = False

    def free_bytes(self) -> int:
        with self._using():
            setting = device_memory_setting()
            return self.gpu.free_bytes() if setting is None else setting

    def load(
        self, graph: Graph, cache: CacheShape, order: DispatchOrder = "overlap"
    ) -> DeviceRunner[CudaDevice]:
        with self._using():
            host = pinnable_on_host() if self.gpu.is_discrete else None
            graph = place(graph, cache, FreeMemory(self.free_bytes(), host), self.device)
            heap = Heap(self.gpu)
            try:
                device = CudaDevice(heap, self._lock, cache, self.choose)
                with device.lowering.repacking(CudaRepacker(self.gpu)):
                    runner = DeviceRunner(device, graph, OverlapConfig(serial=order == "serial"))
            except BaseException:
                heap.close()
                raise
            self._models = [other for other in self._models if not other.closed] + [device]
        return runner

    def project(self, x: np.ndarray, projection: Projection) -> np.ndarray:
        return self._product(x, projection, None)

    def multiply(self, x: np.ndarray, grid: Mode, matrix: PackedMatrix) -> np.ndarray:
        out = self._product(x, Projection("weights", matrix), grid)
        return out.view(np.int32) if matrix.scales is None else out

    def multiply_array(
        self, array: Any, x: View, matrix: PackedMatrix, act_bits: int, token_scale: bool
    ) -> Any:
        """Multiplies a PyTorch or CuPy array by the matrix, and returns another of its kind."""
        with self._using():
            return self._resident.multiply(array, x, matrix, act_bits, token_scale, self.choose)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for model in self._models:
                model.close()
            self._resident.close()
            self.gpu.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise DeviceError("this backend is closed")
            yield

    def _product(self, x: np.ndarray, projection: Projection, grid: Mode | None) -> np.ndarray:
        with self._using(), closing(Heap(self.gpu)) as heap:
            standalone = StandaloneMatmul(heap, projection, x.shape[1], integers=grid is not None)
            # bipolar8 is wider than int8, so only some of its values come here.
            return standalone.apply(
                x, self.choose, grid if grid and grid.zero < INT8.zero else INT8
            )
