"""Square layers that share nothing, with and without barriers between them."""

from collections.abc import Callable, Sequence

import numpy as np

from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.waves import Wave, schedule
from vkq.errors import DeviceError
from vkq.tools.benchmarks.comparison import SERIAL, Comparison
from vkq.tools.random_weights import Recipe, random_matrix, random_transform
from vkq.tools.tune.vulkan import PAST_CACHE_BYTES
from vkq.weights.packed import BLOCK_ROWS, ceil_div, round_up
from vkq.weights.projection import Projection

_TOLERANCE = 5e-3  # a few activations round the other way on another device


class Layer:
    """One token times a matrix, with its own weights, input and output."""

    def __init__(self, backend: VulkanBackend, space: Workspace, mode: str, size: int, seed: int):
        rng = np.random.default_rng(seed)
        matrix = random_matrix(rng, size, size, Recipe.named(mode))
        projection = Projection(mode, matrix, random_transform(rng, size))
        x = rng.normal(size=(1, size)).astype(np.float32)
        self.matmul = VulkanMatmul(space, projection, size, 1)
        self.matmul.write(x)
        self.tasks = self.matmul.tasks(backend.choose)
        # NumPy does one tile of rows, another in each layer.
        self._top = seed * BLOCK_ROWS % round_up(size, BLOCK_ROWS)
        tile = matrix.row_slice(self._top, self._top + BLOCK_ROWS).to_float()
        self._wanted = tile @ projection.prepare(x)[0]

    def read(self) -> np.ndarray:
        y: np.ndarray = self.matmul.read(1)[0]
        error = np.linalg.norm(y[self._top : self._top + BLOCK_ROWS] - self._wanted)
        if not error <= _TOLERANCE * len(self._wanted) ** 0.5:  # outputs are about 1 in size
            raise DeviceError(f"{self.tasks[-1].label} differs from NumPy's result")
        return y


def make_layers(
    backend: VulkanBackend, space: Workspace, mode: str, size: int, count: int
) -> list[Layer]:
    return [Layer(backend, space, mode, size, seed) for seed in range(count)]


def pool_size(backend: VulkanBackend, planes: float, size: int, multiple: int) -> int:
    """The number of layers at which a pass over all pushes the first out of a GPU's cache."""
    enough = ceil_div(PAST_CACHE_BYTES, int(planes * size * size) // 8)
    return round_up(enough if backend.capabilities.is_gpu else 1, multiple)


def in_groups(space: Workspace, layers: Sequence[Layer], depths: Sequence[int]) -> Comparison:
    """A comparison of depths: at depth d, each d layers share waves, and a barrier follows."""

    def grouped(depth: int) -> list[Wave]:
        groups = [layers[start : start + depth] for start in range(0, len(layers), depth)]
        return [w for group in groups for w in schedule([t for one in group for t in one.tasks])]

    def outputs(run: Callable[[], None]) -> np.ndarray:
        for layer in layers:
            layer.matmul.poison()
        run()
        return np.concatenate([layer.read() for layer in layers])

    serial = schedule([task for layer in layers for task in layer.tasks], serial=True)
    return Comparison(space, {SERIAL: serial} | {f"depth {d}": grouped(d) for d in depths}, outputs)
