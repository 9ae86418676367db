"""The tools that time single matmuls, for whichever kind of device a backend has."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from vkq.dispatch.tuning import KernelConfig
from vkq.tools.profile import can_profile
from vkq.tools.tune.search import Tuner
from vkq.weights.projection import Projection


class Timers(NamedTuple):
    # Takes a projection, its input's width and the tokens. Gives a model's kernel and its seconds.
    time_matmul: Callable[[Projection, int, int], tuple[KernelConfig, float]]
    copy_rate: Callable[[], float]  # bytes read and written in a second
    new_tuner: Callable[[], Tuner]


def timers_for(backend: Any) -> Timers:
    """The timers of a Vulkan or CUDA backend. The other's driver is not imported."""
    if can_profile(backend):
        from vkq.tools.profile.ceilings import measure_ceilings
        from vkq.tools.tune import vulkan

        return Timers(
            partial(vulkan.time_matmul, backend),
            lambda: measure_ceilings(backend).bytes_per_s,
            partial(vulkan.VulkanTuner, backend),
        )
    from vkq.tools.benchmarks import cuda_suite
    from vkq.tools.tune.cuda import CudaTuner

    return Timers(
        partial(cuda_suite.time_matmul, backend.gpu),
        partial(cuda_suite.copy_rate, backend.gpu),
        partial(CudaTuner, backend.gpu),
    )
