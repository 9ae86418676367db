"""The Vulkan backend."""

from dataclasses import replace

import numpy as np

from vkq.backends.base import DispatchOrder
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.matmul import Chooser
from vkq.backends.spirv.overlap import stored_overlap
from vkq.backends.spirv.standalone import in_parts
from vkq.backends.spirv.tuned import TunedConfigs
from vkq.backends.vulkan.device import VulkanDevice, VulkanRunner
from vkq.backends.vulkan.kernels import Kernels
from vkq.backends.vulkan.logical import LogicalDevice
from vkq.backends.vulkan.memory import Transfers
from vkq.backends.vulkan.memory_types import free_bytes, free_host_bytes
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.backends.vulkan.repack import VulkanRepacker
from vkq.backends.vulkan.standalone import run_matmul
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.placement import FreeMemory, place
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.steps import MAX_ROWS
from vkq.errors import DeviceError
from vkq.graph.graph import Graph
from vkq.graph.state import CacheShape
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform


class VulkanBackend:
    """An open Vulkan device. `capabilities` may hold it to less than it can do."""

    name = "vulkan"
    takes_drafters = True
    ring_rows = MAX_ROWS

    def __init__(self, physical: PhysicalDevice, capabilities: Capabilities | None = None) -> None:
        self.device = physical.name
        self.physical = physical
        self.capabilities = capabilities or physical.capabilities
        self.choose: Chooser = TunedConfigs(physical.identity).choose
        self._device = LogicalDevice(physical, self.capabilities)
        try:
            self.kernels = Kernels(self._device)
        except BaseException:
            self._device.close()
            raise
        self._transfers = Transfers(self._device)
        self._spaces: list[Workspace] = []
        self._closed = False

    def workspace(self) -> Workspace:
        with self._device.lock:
            if self._closed:
                raise DeviceError("this backend is closed")
            space = Workspace(self._device, self.kernels, self._transfers)
            self._spaces = [other for other in self._spaces if not other.closed] + [space]
        return space

    def free_bytes(self) -> int:
        return free_bytes(self.physical)

    def load(
        self, graph: Graph, cache: CacheShape, order: DispatchOrder = "overlap"
    ) -> VulkanRunner:
        free = FreeMemory(self.free_bytes(), free_host_bytes(self.physical))
        graph = place(graph, cache, free, self.device)
        with self._device.lock:
            space = self.workspace()
            try:
                stored = stored_overlap(self.physical.identity, self.capabilities)
                overlap = replace(stored, serial=order == "serial")
                device = VulkanDevice(space, cache, self.choose)
                with device.lowering.repacking(VulkanRepacker(self.workspace())):
                    return DeviceRunner(device, graph, overlap)
            except BaseException:
                space.close()
                raise

    def project(self, x: np.ndarray, projection: Projection) -> np.ndarray:
        return in_parts(x, projection, None, self.capabilities, self._product)

    def multiply(self, x: np.ndarray, grid: Mode, matrix: PackedMatrix) -> np.ndarray:
        projection = Projection("weights", matrix, InputTransform())
        return in_parts(x, projection, grid, self.capabilities, self._product)

    def close(self) -> None:
        with self._device.lock:
            if self._closed:
                return
            self._closed = True
            for space in self._spaces:
                space.close()
            self._transfers.close()
            self.kernels.close()
            self._device.close()

    def _product(self, x: np.ndarray, projection: Projection, grid: Mode | None) -> np.ndarray:
        with self._device.lock, self.workspace() as space:
            return run_matmul(space, x, projection, grid, self.choose)
