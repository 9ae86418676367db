"""A model's share of a Vulkan device, as the runner sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from vkq.backends.spirv.lowering import SpirvLowering
from vkq.backends.spirv.matmul import Chooser
from vkq.backends.vulkan.program import Program
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.device import Plan
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.steps import StepKey
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave
from vkq.graph.state import CacheShape


class VulkanDevice:
    def __init__(self, space: Workspace, shape: CacheShape, choose: Chooser) -> None:
        self.space = space
        self.lowering = SpirvLowering(space.heap, shape, space.device.capabilities, choose)

    @contextmanager
    def using(self) -> Iterator[None]:
        with self.space.device.lock:
            self.space.require_open()
            yield

    def host_buffer(self, size: int) -> tuple[Range, Callable[[], np.ndarray]]:
        at, mapped = self.space.heap.mapped(size)
        return at, lambda: mapped

    def send(self, at: Range, array: np.ndarray) -> None:
        self.space.send(at, array)

    def reserve(self, waves: Sequence[Wave]) -> None:
        self.space.heap.arena(plan_scratch(waves, self.lowering.caps.alignment)[1])

    def record(self, key: StepKey, plan: Plan) -> Program:
        return self.space.record_best(lambda caps: plan(self.lowering.held_to(caps)))

    def close(self) -> None:
        self.space.close()


VulkanRunner = DeviceRunner[VulkanDevice]
