"""Checks and times one matmul on a Vulkan device."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from vkq.backends.spirv.launches import MatmulProblem
from vkq.backends.spirv.lowering import ROW_BUCKETS, bucket
from vkq.backends.spirv.matmul import can_fuse_input
from vkq.backends.spirv.tuned import TunedConfigs
from vkq.backends.vulkan import VulkanBackend
from vkq.backends.vulkan.program import Program
from vkq.backends.vulkan.standalone import VulkanMatmul
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.tasks import Task
from vkq.dispatch.tuning import KernelConfig
from vkq.dispatch.waves import schedule
from vkq.errors import DeviceError, InputError
from vkq.graph.fused import FusedMatmul
from vkq.tools.speed import WARM_UP_SECONDS
from vkq.tools.tune.checking import checked_rows, is_close
from vkq.tools.tune.search import Outcome, search
from vkq.weights.packed import ceil_div
from vkq.weights.projection import Projection

PAST_CACHE_BYTES = 200 << 20  # several times any GPU's L2
_MAX_COPIES = 256
_MIN_MATMULS = 32  # between two timestamps, which take a few microseconds themselves
_ROUNDS = 7


def keep_busy(program: Program, seconds: float) -> None:
    """Brings a GPU's clock up. Runs are queued back to back, as pauses let it fall."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        program.run(times=8)


class MatmulBench:
    """One matmul to check and time.

    Copies of the matrix run in turn with barriers between, so that weights come from memory.
    Each time includes quantizing the input. Without `fuse`, that is a dispatch of its own.
    """

    def __init__(
        self, space: Workspace, projection: Projection, inputs: int, tokens: int, fuse: bool = True
    ) -> None:
        self._space = space
        max_tokens = space.device.capabilities.binding_bytes // (4 * max(projection.matrix.shape))
        if bucket(tokens) > max_tokens:
            fits = max(size for size in ROW_BUCKETS if size <= max_tokens)
            raise InputError(f"{tokens} rows are more than this device binds: use --batch {fits}")
        x = np.random.default_rng(0).normal(size=(tokens, inputs)).astype(np.float32)
        count = min(ceil_div(PAST_CACHE_BYTES, projection.matrix.nbytes), _MAX_COPIES)
        self._first = VulkanMatmul(space, projection, inputs, tokens)
        self._copies = [self._first]
        if space.device.capabilities.is_gpu:
            self._copies += [self._first.copy() for _ in range(count - 1)]
        self._first.write(x)
        problem = self._first.loaded.problem(self._first.tokens)
        self.problem = replace(problem, can_fuse_input=fuse and problem.can_fuse_input)
        self._checked_rows, self._wanted = checked_rows(projection, x)

    def compile(self, configs: Sequence[KernelConfig]) -> None:
        """Builds these kernels side by side, which is much quicker than one at a time."""
        self._space.kernels.for_tasks(
            task for config in configs for task in self._tasks(config, self._copies[:1])
        )

    def is_right(self, config: KernelConfig) -> bool:
        self._first.poison()
        with closing(
            self._space.program(schedule(self._tasks(config, self._copies[:1])))
        ) as program:
            program.run()
        got = self._first.read(len(self._wanted[0]))
        return bool(np.isfinite(got).all()) and is_close(got[:, self._checked_rows], *self._wanted)

    def seconds(
        self, configs: Sequence[KernelConfig], warm: float = WARM_UP_SECONDS
    ) -> list[float]:
        """The median time of one matmul by each kernel. They alternate, to share any drift."""
        laps = ceil_div(_MIN_MATMULS, len(self._copies)) if len(self._copies) > 1 else 1
        copies = self._copies * laps
        with ExitStack() as stack:
            programs = []
            for config in configs:
                waves = schedule(self._tasks(config, copies), serial=True)
                programs.append(
                    stack.enter_context(closing(self._space.program(waves, len(waves))))
                )
            keep_busy(programs[0], warm)
            rounds = [[program.timed_run().sum() for program in programs] for _ in range(_ROUNDS)]
        return [float(median) / len(copies) for median in np.median(rounds, axis=0)]

    def _tasks(self, config: KernelConfig, copies: Sequence[VulkanMatmul]) -> list[Task]:
        return [task for copy in copies for task in copy.tasks(lambda *_: config)]


class VulkanTuner:
    def __init__(self, backend: VulkanBackend) -> None:
        self._backend, self.cache = backend, TunedConfigs(backend.physical.identity)
        self._done: set[MatmulProblem] = set()

    def search(
        self, op: FusedMatmul, projection: Projection, tokens: int
    ) -> tuple[MatmulProblem, Outcome] | None:
        """Searches one matmul. Returns None if an equal one has been searched."""
        with self._backend.workspace() as space:
            bench = MatmulBench(space, projection, op.source.width, tokens, can_fuse_input(op))
            if bench.problem in self._done:
                return None
            self._done.add(bench.problem)
            return bench.problem, search(bench, self._backend.capabilities)


def time_matmul(
    backend: VulkanBackend, projection: Projection, inputs: int, tokens: int
) -> tuple[KernelConfig, float]:
    """The kernel that a model would use, and its seconds."""
    with backend.workspace() as space:
        bench = MatmulBench(space, projection, inputs, tokens)
        config = backend.choose(bench.problem, backend.capabilities)
        if not bench.is_right(config):
            raise DeviceError(
                f"{config} gives wrong results for {projection.matrix} on {backend.device}"
            )
        return config, bench.seconds([config])[0]
