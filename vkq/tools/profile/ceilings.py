"""What a Vulkan device can do at best, measured on it."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from vkq.backends.spirv.tasks import spirv_task
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.tasks import Range, Task
from vkq.tools.tune.vulkan import keep_busy
from vkq.weights.packed import ceil_div

_CHAINS = 8  # as in ceiling.comp
_COPY_BYTES_PER_UNIT = 4 << 20  # far past any cache, yet small on a small device


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float  # of a copy, counting what it reads and what it writes
    operations_per_s: float | None  # int8 multiplies and adds, on the best unit that there is
    barrier_seconds: float  # of an empty dispatch and the barrier after it


def measure_ceilings(backend: VulkanBackend) -> Ceilings:
    device = backend.capabilities
    size = min(device.units * _COPY_BYTES_PER_UNIT, device.binding_bytes)
    threads = min(device.threads, 256)
    with backend.workspace() as space:
        noise = np.random.default_rng(0).bit_generator.random_raw(size // 8)  # zeros run faster
        bindings = {"source": space.heap.upload([noise]), "result": space.heap.allocate(size)}
        groups = 256, ceil_div(size // 16, 256 * threads), 1
        copy = spirv_task(
            "ceiling_copy", {"THREADS": threads}, bindings, groups, {"count": size // 16}
        )
        empty = replace(copy, grid=(1, 1, 1), arguments=bindings | {"count": 0})
        return Ceilings(
            bytes_per_s=2 * size / _seconds(space, copy, 8, warm=1.0),
            operations_per_s=_operations_per_s(space, bindings, threads),
            barrier_seconds=_seconds(space, empty, 200),
        )


def _operations_per_s(space: Workspace, bindings: dict[str, Range], threads: int) -> float | None:
    device = space.device.capabilities
    m, n, k = device.int8_unit
    if "matrix" in device.tiers:
        name, per_round = "ceiling_matrix", threads // device.subgroup * m * n * k
    elif "dot" in device.tiers:
        name, per_round = "ceiling_dot", threads * 4
    else:
        return None
    groups, rounds = 8 * device.units, 512 if device.is_gpu else 8
    constants = {"THREADS": threads, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    task = spirv_task(name, constants, bindings, (groups, 1, 1), {"count": rounds})
    return 2 * groups * rounds * _CHAINS * per_round / _seconds(space, task, 4)


def _seconds(space: Workspace, task: Task, times: int, warm: float = 0.1) -> float:
    with closing(space.program([[replace(task)] for _ in range(times)], times)) as program:
        keep_busy(program, warm)
        return float(np.median([program.timed_run().sum() for _ in range(5)])) / times
