"""Single matrix products on a Vulkan device."""

import copy
from dataclasses import replace

import numpy as np

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.matmul import Chooser
from vkq.backends.spirv.standalone import LoneProduct, tokens_at_once
from vkq.backends.vulkan.fallback import linear_on
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.tasks import Task
from vkq.dispatch.waves import schedule
from vkq.weights.modes import Mode
from vkq.weights.projection import Projection


class LoadedProduct(LoneProduct):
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

    def copy(self) -> "LoadedProduct":
        """The same product, input and output, with the weights at another address."""
        twin = copy.copy(self)
        twin.linear = copy.copy(self.linear)
        pieces = self.linear.weights.pieces
        moved = [replace(piece, at=self._space.heap.allocate(piece.at.size)) for piece in pieces]
        self._space.mover.write([], [(a.at, b.at) for a, b in zip(pieces, moved, strict=True)])
        twin.linear.weights = replace(self.linear.weights, pieces=moved)
        return twin

    def tasks(self, choose: Chooser, able: Capabilities | None = None) -> list[Task]:
        linear = linear_on(self.linear, able) if able else self.linear
        return linear.tasks(self.frame(), choose)


def run_product(
    space: Workspace, x: np.ndarray, projection: Projection, grid: Mode | None, choose: Chooser
) -> np.ndarray:
    """x times a projection of which one row of input and of output fits a binding."""
    tokens = tokens_at_once(len(x), projection, space.device.capabilities)
    product = LoadedProduct(space, projection, x.shape[1], tokens, grid)
    program = space.record_best(lambda able: schedule(product.tasks(choose, able)))
    return product.apply(x, lambda count: program.run(live=count / tokens))
