"""Checks and times one matmul on a CUDA device, under graph replay."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from vkq.backends.cuda.blas import Gemm
from vkq.backends.cuda.gpu import Gpu, Work
from vkq.backends.cuda.launch import Launch, Pointer
from vkq.backends.cuda.memory import Heap, pointer_to
from vkq.backends.cuda.problem import F16, MAX_EARLY_TOKENS, MatmulProblem
from vkq.backends.cuda.standalone import StandaloneMatmul
from vkq.backends.cuda.tasks import Program
from vkq.backends.cuda.tuned import TunedPlans, default_configs, key_of, neighbours, plan_of
from vkq.dispatch.tasks import Range
from vkq.dispatch.tuning import KernelConfig, Key
from vkq.dispatch.waves import schedule
from vkq.errors import DeviceError
from vkq.graph.fused import FusedMatmul
from vkq.tools.tune.checking import checked_rows, is_close
from vkq.tools.tune.search import Outcome, climb
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import ceil_div, round_up
from vkq.weights.projection import Projection

_TIMES_THE_CACHE = 4  # the copies of a matrix are this much larger than L2
_MAX_COPIES = 256
_MIN_MATMULS = 24  # in a graph, whose own launch then hardly counts
_ROUNDS = 7
_CHECKED_TOKENS = 32


class CudaBench:
    """One matmul to check and time, with an FP16 input and output.

    Copies of the matrix run one after another, so that weights come from memory and not from L2.
    """

    def __init__(self, heap: Heap, projection: Projection, inputs: int, tokens: int) -> None:
        self._heap, self._device = heap, heap.device
        x = (
            np.random.default_rng(0)
            .standard_normal((tokens, inputs), np.float32)
            .astype(np.float16)
        )
        self._out = heap.allocate(2 * tokens * projection.rows)
        standalone = StandaloneMatmul(heap, projection, inputs, integers=False)
        places = pointer_to(heap.upload([x])), pointer_to(self._out)
        self.problem = standalone.loaded.problem(standalone.frame(*places, tokens, F16, F16))
        matrix = self.problem.matrix
        assert matrix.planes is not None
        self._copies = [
            replace(self.problem, matrix=type(matrix)(*(_moved(part, copy) for part in matrix)))
            for copy in _copies(heap, matrix.planes.buffer.whole())
        ]
        self._scratch = heap.allocate(1)
        self._tokens = np.unique(np.linspace(0, tokens - 1, _CHECKED_TOKENS).astype(int))
        self._rows, self._wanted = checked_rows(projection, x[self._tokens].astype(np.float32))

    def compile(self, configs: Sequence[KernelConfig]) -> None:
        works = [work for config in configs for work in self._works(config, self._copies[:1])[0]]
        self._device.prepare(work.kernel for work in works if isinstance(work, Launch))

    def is_right(self, config: KernelConfig) -> bool:
        self._device.fill(pointer_to(self._out), self._out.size, 0xFF)
        for work in self._works(config, self._copies[-1:])[0]:
            self._device.run(work)
        got = self._heap.read(self._out).view(np.float16).reshape(self.problem.tokens, -1)
        checked = got[self._tokens][:, self._rows].astype(np.float32)
        return bool(np.isfinite(got).all()) and is_close(checked, *self._wanted)

    def seconds(self, configs: Sequence[KernelConfig], warm: float) -> list[float]:
        """Each kernel's time as a model runs it: with packing, and starting early if short."""
        early = self.problem.tokens <= MAX_EARLY_TOKENS
        return median_seconds(self._device, [self.chain(c, early=early) for c in configs], warm)

    def chain(
        self, config: KernelConfig, packing: bool = True, early: bool = True
    ) -> list[list[Work]]:
        """The works of each matmul. Without `packing`, they read what was packed just now."""
        matmuls = self._works(config, self._copies, early)
        if packing:
            return matmuls
        for work in matmuls[0]:
            self._device.run(work)
        return [works[-1:] for works in matmuls]

    def _works(
        self, config: KernelConfig, copies: Sequence[MatmulProblem], early: bool = True
    ) -> list[list[Work]]:
        plan = plan_of(config, self.problem, self._device)
        assert plan is not None
        programs = [Program(schedule(plan.tasks(copy))) for copy in copies]
        if programs[0].scratch_bytes > self._scratch.size:
            self._scratch = self._heap.allocate(programs[0].scratch_bytes)
        return [program.works(pointer_to(self._scratch), early) for program in programs]


class CudaTuner:
    def __init__(self, device: Gpu) -> None:
        self._device, self.cache = device, TunedPlans(device)
        self._done: set[Key] = set()

    def search(
        self, op: FusedMatmul, projection: Projection, tokens: int
    ) -> tuple[MatmulProblem, Outcome] | None:
        """Searches one matmul. Returns None if an equal one was searched, or if cuBLAS runs it."""
        if isinstance(projection.matrix, DenseMatrix):
            return None
        with closing(Heap(device := self._device)) as heap:
            bench = CudaBench(heap, projection, op.source.width, tokens)
            if (key := key_of(problem := bench.problem)) in self._done:
                return None
            self._done.add(key)
            defaults = default_configs(problem, device)
            return problem, climb(bench, defaults, lambda best: neighbours(best, problem, device))


def blas_chain(
    heap: Heap, tokens: int, rows: int, columns: int, precision: Literal["fp16", "int8"]
) -> list[list[Work]]:
    """The same work for cuBLAS, checked. FP16 gives FP16, and int8 gives int32."""
    rng, half = np.random.default_rng(0), precision == "fp16"
    x, pattern = (
        rng.standard_normal(shape, np.float32).astype(np.float16) / 4
        if half
        else rng.integers(-127, 128, shape, np.int8)
        for shape in ((tokens, columns), (min(rows, 251), columns))
    )
    w = np.resize(pattern, (rows, columns))
    source, out = heap.upload([x]), heap.allocate((2 if half else 4) * tokens * rows)
    gemm = Gemm(
        *(pointer_to(source), Pointer(0), pointer_to(out), tokens, rows, columns, precision),
        transpose_b=True,
        half_out=half,
    )
    gemms = [replace(gemm, b=pointer_to(copy)) for copy in _copies(heap, heap.upload([w]))]
    heap.device.run(gemms[-1])
    got = heap.read(out).view(np.float16 if half else np.int32).reshape(tokens, rows)
    wanted = x[-_CHECKED_TOKENS:].astype(np.float32) @ w[-32:].astype(np.float32).T
    if not is_close(got[-_CHECKED_TOKENS:, -32:].astype(np.float32), wanted):
        raise DeviceError(f"cuBLAS gives wrong {precision} results on {heap.device.name}")
    return [[gemm] for gemm in gemms]


def median_seconds(device: Gpu, chains: Sequence[list[list[Work]]], warm: float) -> list[float]:
    """The median time of one matmul of each chain. The chains alternate, to share any drift."""
    chains = [chain * ceil_div(_MIN_MATMULS, len(chain)) for chain in chains]
    with closing(Heap(device)) as heap:
        graphs = [heap.keep(device.record([w for works in c for w in works])) for c in chains]
        deadline = time.perf_counter() + warm
        while time.perf_counter() < deadline:
            device.seconds(graphs[0], 8)
        rounds = [[device.seconds(graph)[0] for graph in graphs] for _ in range(_ROUNDS)]
    medians = np.median(rounds, axis=0)
    return [float(median) / len(chain) for median, chain in zip(medians, chains, strict=True)]


def _copies(heap: Heap, original: Range) -> list[Range]:
    size = round_up(original.size, 256)
    count = min(ceil_div(_TIMES_THE_CACHE * heap.device.cache_bytes, size), _MAX_COPIES)
    whole = heap.allocate(count * size)
    copies = [whole.part(index * size, original.size) for index in range(count)]
    for copy in copies:
        heap.device.copy(pointer_to(copy), pointer_to(original), original.size)
    return copies


def _moved(part: Any, copy: Range) -> Any:
    return copy.part(part.offset, part.size) if isinstance(part, Range) else part
