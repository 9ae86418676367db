"""How near decode comes to a Vulkan device's memory bandwidth, for `vkq devices --check`."""

from contextlib import closing

import numpy as np

from vkq.backends import vulkan
from vkq.backends.vulkan.timed_choices import is_timed
from vkq.errors import DeviceError
from vkq.tools.profile.ceilings import measure_ceilings
from vkq.tools.random_weights import SHAPES, Recipe, random_matrix, random_transform
from vkq.tools.tune.vulkan import time_matmul
from vkq.weights.projection import Projection

_MODES = "binary", "quaternary", "bipolar4"


def bandwidth_report(device: int, profile: str | None) -> list[str]:
    if not is_timed(vulkan.find_device(device)):
        return []
    try:
        with closing(vulkan.open_backend(device, profile)) as backend:
            return _measured(backend)
    except DeviceError as error:
        return [f"bandwidth: not measured, since {error}"]


def _measured(backend: vulkan.VulkanBackend) -> list[str]:
    model = "llama-8b" if backend.capabilities.is_gpu else "smollm2-135m"
    rng, (rows, columns) = np.random.default_rng(0), SHAPES[model].matrices["up"]
    ceiling = measure_ceilings(backend).bytes_per_s
    lines = [f"bandwidth: {ceiling / 1e9:.1f} GB/s in a copy"]
    for mode in _MODES:
        matrix = random_matrix(rng, rows, columns, Recipe.named(mode))
        projection = Projection(mode, matrix, random_transform(rng, columns))
        config, seconds = time_matmul(backend, projection, columns, 1)
        rate = matrix.nbytes / seconds
        lines.append(
            f"decode, {mode} {rows}x{columns}: {rate / 1e9:.1f} GB/s, {rate / ceiling:.0%} of that "
            f"[{config.pipeline}]"
        )
    return lines
