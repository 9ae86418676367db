"""The Kompute backend."""

from contextlib import closing

import numpy as np

from vkq.backends.base import CacheShape, DispatchOrder
from vkq.backends.kompute.device import KomputeDevice
from vkq.backends.kompute.program import Program
from vkq.backends.kompute.tensors import Tensors, kp, reported
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.standalone import StandaloneMatmul, in_parts, tokens_at_once
from vkq.backends.spirv.tiles import default_config
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.steps import MAX_ROWS
from vkq.dispatch.waves import schedule
from vkq.errors import DeviceError
from vkq.graph.graph import Graph
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform


class KomputeBackend:
    name = "kompute"
    takes_drafters = True
    ring_rows = MAX_ROWS

    def __init__(self, index: int, capabilities: Capabilities) -> None:
        with reported("open the device"):
            self._manager = kp.Manager(index)
        self.device: str = self._manager.get_device_properties()["device_name"]
        self._capabilities = capabilities
        self._opened: list[Tensors] | None = []

    def load(
        self, graph: Graph, cache: CacheShape, order: DispatchOrder = "overlap"
    ) -> DeviceRunner[KomputeDevice]:
        tensors = self._tensors()
        try:
            device = KomputeDevice(tensors, cache, self._capabilities)
            return DeviceRunner(device, graph, OverlapConfig(serial=order == "serial"))
        except BaseException:
            tensors.close()
            raise

    def project(self, x: np.ndarray, projection: Projection) -> np.ndarray:
        return in_parts(x, projection, None, self._capabilities, self._product)

    def multiply(self, x: np.ndarray, grid: Mode, matrix: PackedMatrix) -> np.ndarray:
        projection = Projection("weights", matrix, InputTransform())
        return in_parts(x, projection, grid, self._capabilities, self._product)

    def close(self) -> None:
        if self._opened is not None:
            for tensors in self._opened:
                tensors.close()
            self._opened = None
            self._manager.destroy()

    def _tensors(self) -> Tensors:
        if self._opened is None:
            raise DeviceError("this backend is closed")
        self._opened = [one for one in self._opened if not one.closed] + [Tensors(self._manager)]
        return self._opened[-1]

    def _product(self, x: np.ndarray, projection: Projection, grid: Mode | None) -> np.ndarray:
        device = self._capabilities
        tokens = tokens_at_once(len(x), projection, device)
        with closing(self._tensors()) as tensors:
            matmul = StandaloneMatmul(tensors, device, projection, x.shape[1], tokens, grid)
            waves = schedule(matmul.loaded.tasks(matmul.frame(), default_config))
            program = Program(tensors, device, waves)
            return matmul.apply(x, lambda count: program.run())
