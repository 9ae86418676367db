"""A few matmuls that are ready to be timed on a device, as one set of choices would run them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vkq.backends.spirv.tiles import default_config
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.dispatch.waves import schedule
from vkq.weights.modes import BINARY, Mode, bipolar
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

_WIDTH = 128  # of a block
_SAMPLE_SECONDS = 0.004  # far longer than a submission takes
_CHECKED_TOKENS = 8


class Case(NamedTuple):
    projection: Projection
    x: np.ndarray
    repeats: int  # in one submission, with barriers between


def cases_for(physical: PhysicalDevice) -> list[Case]:
    """Decode at 1 and 4 bits, and then prefill at both. A phone may take long over even these."""
    columns, tokens = (4096, 256) if physical.capabilities.is_gpu else (256, 40)
    stages = [(columns, 1, 32), (columns, tokens, 2)]
    if not physical.is_discrete:
        stages = [(columns, 1, 4), (columns // 4, tokens, 1)]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, columns), np.float32)
    return [
        Case(_projection(rng, rows, columns, mode), x[:count], repeats)
        for rows, count, repeats in stages
        for mode in (BINARY, bipolar(4))
    ]


def _projection(rng: np.random.Generator, rows: int, columns: int, mode: Mode) -> Projection:
    modes = np.full((rows // BLOCK_ROWS, columns // _WIDTH), mode.id, np.uint8)
    words = rng.integers(1 << 32, size=modes.size * mode.planes * _WIDTH, dtype=np.uint32)
    scales = np.full((rows, columns // _WIDTH), 0.01, np.float16)
    matrix = PackedMatrix((rows, columns), _WIDTH, modes, words, _WIDTH, scales)
    return Projection("trial", matrix, InputTransform(rotate=True))


class Trial:
    """It opens the device for itself, as a queue and a subgroup size belong to an open device."""

    def __init__(self, physical: PhysicalDevice, cases: Sequence[Case]) -> None:
        self._backend = VulkanBackend(physical)
        try:
            self._prepare(cases)
        except BaseException:
            self.close()
            raise

    def seconds(self, case: int) -> float:
        """The time of one matmul. The host's clock takes it, as a queue may have no timestamps."""
        runs, began = self._runs[case], time.perf_counter()
        self._programs[case].run(runs)
        seconds = (time.perf_counter() - began) / runs
        self._runs[case] = min(max(round(_SAMPLE_SECONDS / seconds), 1), 64)
        return seconds / self._repeats[case]

    def close(self) -> None:
        self._backend.close()

    def _prepare(self, cases: Sequence[Case]) -> None:
        space = self._backend.workspace()
        matmuls = [VulkanMatmul(space, one.projection, one.x.shape[1], len(one.x)) for one in cases]
        tasks = [matmul.tasks(default_config) for matmul in matmuls]
        space.kernels.for_tasks(task for own in tasks for task in own)  # side by side
        self._programs, self.results = [], []
        self._repeats, self._runs = [case.repeats for case in cases], [1] * len(cases)
        for case, matmul, own in zip(cases, matmuls, tasks, strict=True):
            repeated = [replace(task) for _ in range(case.repeats) for task in own]
            self._programs.append(space.record(schedule(repeated, serial=True)))
            matmul.write(case.x)
            self._programs[-1].run()
            self.results.append(matmul.read(min(len(case.x), _CHECKED_TOKENS)))
