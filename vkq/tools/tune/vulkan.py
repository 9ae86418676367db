"""Checks and times one matrix product on a Vulkan device."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from vkq.backends.spirv.lowering import ROW_BUCKETS, bucket
from vkq.backends.spirv.matmul import can_fuse_input
from vkq.backends.spirv.tiles import Choice, Product
from vkq.backends.spirv.tuned import TunedChoices
from vkq.backends.vulkan import VulkanBackend
from vkq.backends.vulkan.program import Program
from vkq.backends.vulkan.standalone import LoadedProduct
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.tasks import Task
from vkq.dispatch.waves import schedule
from vkq.errors import DeviceError, InputError
from vkq.graph.ops import Linear
from vkq.tools.speed import WARM_UP_SECONDS
from vkq.tools.tune.checking import checked_rows, is_close
from vkq.tools.tune.search import Outcome, search
from vkq.weights.packed import ceil_div
from vkq.weights.projection import Projection

PAST_CACHE_BYTES = 200 << 20  # several times any GPU's L2
_MOST_COPIES = 256
_LEAST_PRODUCTS = 32  # between two timestamps, which take a few microseconds themselves
_ROUNDS = 7


def keep_busy(program: Program, seconds: float) -> None:
    """Brings a GPU's clock up. Runs are queued back to back, as pauses let it fall."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        program.run(times=8)


class ProductBench:
    """Copies of a matrix run in turn with barriers between, so weights come from memory.

    Each time includes quantizing the input. Without `fuse`, that is a dispatch of its own.
    """

    def __init__(
        self, space: Workspace, projection: Projection, inputs: int, tokens: int, fuse: bool = True
    ) -> None:
        self._space = space
        most = space.device.capabilities.binding_bytes // (4 * max(projection.matrix.shape))
        if bucket(tokens) > most:
            fits = max(size for size in ROW_BUCKETS if size <= most)
            raise InputError(f"{tokens} rows are more than this device binds: use --batch {fits}")
        x = np.random.default_rng(0).normal(size=(tokens, inputs)).astype(np.float32)
        count = min(ceil_div(PAST_CACHE_BYTES, projection.matrix.nbytes), _MOST_COPIES)
        self._first = LoadedProduct(space, projection, inputs, tokens)
        self._copies = [self._first]
        if space.device.capabilities.is_gpu:
            self._copies += [self._first.copy() for _ in range(count - 1)]
        self._first.write(x)
        product = self._first.linear.product(self._first.tokens)
        self.product = replace(product, can_fuse_input=fuse and product.can_fuse_input)
        self._checked_rows, self._wanted = checked_rows(projection, x)

    def compile(self, choices: Sequence[Choice]) -> None:
        """Builds these side by side, which is much quicker than one at a time."""
        self._space.kernels.for_tasks(
            task for choice in choices for task in self._tasks(choice, self._copies[:1])
        )

    def is_right(self, choice: Choice) -> bool:
        self._first.poison()
        with closing(
            self._space.program(schedule(self._tasks(choice, self._copies[:1])))
        ) as program:
            program.run()
        got = self._first.read(len(self._wanted))
        return bool(np.isfinite(got).all()) and is_close(got[:, self._checked_rows], self._wanted)

    def seconds(self, choices: Sequence[Choice], warm: float = WARM_UP_SECONDS) -> list[float]:
        """The median time of one product by each choice. They take turns, to share any drift."""
        laps = ceil_div(_LEAST_PRODUCTS, len(self._copies)) if len(self._copies) > 1 else 1
        copies = self._copies * laps
        with ExitStack() as stack:
            programs = []
            for choice in choices:
                waves = schedule(self._tasks(choice, copies), serial=True)
                programs.append(
                    stack.enter_context(closing(self._space.program(waves, len(waves))))
                )
            keep_busy(programs[0], warm)
            rounds = [[program.timed_run().sum() for program in programs] for _ in range(_ROUNDS)]
        return [float(median) / len(copies) for median in np.median(rounds, axis=0)]

    @staticmethod
    def _tasks(choice: Choice, copies: Sequence[LoadedProduct]) -> list[Task]:
        return [task for copy in copies for task in copy.tasks(lambda *_: choice)]


class VulkanTuner:
    def __init__(self, backend: VulkanBackend) -> None:
        self._backend, self.winners = backend, TunedChoices(backend.physical.identity)
        self._done: set[Product] = set()

    def search(
        self, op: Linear, projection: Projection, tokens: int
    ) -> tuple[Product, Outcome] | None:
        """None if an equal product has been searched."""
        with self._backend.workspace() as space:
            bench = ProductBench(space, projection, op.source.width, tokens, can_fuse_input(op))
            if bench.product in self._done:
                return None
            self._done.add(bench.product)
            return bench.product, search(bench, self._backend.capabilities)


def time_product(
    backend: VulkanBackend, projection: Projection, inputs: int, tokens: int
) -> tuple[Choice, float]:
    """The kernel that a model would use, and its seconds."""
    with backend.workspace() as space:
        bench = ProductBench(space, projection, inputs, tokens)
        choice = backend.choose(bench.product, backend.capabilities)
        if not bench.is_right(choice):
            raise DeviceError(
                f"{choice} gives wrong results for {projection.matrix} on {backend.device}"
            )
        return choice, bench.seconds([choice])[0]
