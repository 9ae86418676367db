"""Standalone matmuls on a Vulkan device."""

import copy
from dataclasses import replace

import numpy as np

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.matmul import Chooser
from vkq.backends.spirv.standalone import StandaloneMatmul, tokens_at_once
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.tasks import Task
from vkq.dispatch.waves import schedule
from vkq.weights.modes import Mode
from vkq.weights.projection import Projection


class VulkanMatmul(StandaloneMatmul):
    def __init__(
        self,
        space: Workspace,
        projection: Projection,
        inputs: int,
        tokens: int,
        grid: Mode | None = None,
    ) -> None:
        super().__init__(space.heap, space.device.capabilities, projection, inputs, tokens, grid)
        self._space = space

    def copy(self) -> "VulkanMatmul":
        """The same matmul, input and output, with the weights at another address."""
        twin = copy.copy(self)
        twin.loaded = copy.copy(self.loaded)
        shards = self.loaded.weights.shards
        moved = [replace(shard, at=self._space.heap.allocate(shard.at.size)) for shard in shards]
        self._space.transfers.write([], [(a.at, b.at) for a, b in zip(shards, moved, strict=True)])
        twin.loaded.weights = replace(self.loaded.weights, shards=moved)
        return twin

    def tasks(self, choose: Chooser, caps: Capabilities | None = None) -> list[Task]:
        return self.loaded.tasks(self.frame(caps), choose)


def run_matmul(
    space: Workspace, x: np.ndarray, projection: Projection, grid: Mode | None, choose: Chooser
) -> np.ndarray:
    """Multiplies x by a projection of which one row of input and of output fits a binding."""
    tokens = tokens_at_once(len(x), projection, space.device.capabilities)
    matmul = VulkanMatmul(space, projection, x.shape[1], tokens, grid)
    program = space.record_best(lambda caps: schedule(matmul.tasks(choose, caps)))
    return matmul.apply(x, lambda count: program.run(live=count / tokens))
