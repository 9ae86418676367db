"""Searches tiers, tile sizes and splits for the fastest kernel that is right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.launches import candidates
from vkq.backends.spirv.matmul import can_fuse_input
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tiles import default_configs
from vkq.dispatch.tuning import KernelConfig
from vkq.errors import DeviceError, KernelError
from vkq.graph.fused import FusedExperts, FusedMatmul
from vkq.graph.graph import Graph
from vkq.graph.passes.fuse import fuse
from vkq.graph.passes.simplify import simplify
from vkq.weights.deferred import DeferredMatrix, stack_raw
from vkq.weights.layout import format_of
from vkq.weights.projection import Matrix, Projection, stack

_MOVE_BELOW = 0.98  # of the best time so far: smaller gains are within the noise
_RUNNER_UP_BELOW = 1.25  # of the best time: a slower kernel is not searched further
_MAX_MOVES = 4
_WARM_SECONDS = 0.4


class Bench(Protocol):
    problem: Any

    def compile(self, configs: Sequence[KernelConfig]) -> None: ...

    def is_right(self, config: KernelConfig) -> bool: ...

    def seconds(self, configs: Sequence[KernelConfig], warm: float) -> list[float]: ...


@dataclass(frozen=True)
class Outcome:
    default: KernelConfig
    default_seconds: float
    best: KernelConfig
    best_seconds: float
    tried: int
    wrong: list[KernelConfig]


class Tuner(Protocol):
    """Searches the kernels of one kind of device."""

    cache: Any  # the device's `TuningCache`

    def search(
        self, op: FusedMatmul, projection: Projection, tokens: int
    ) -> tuple[Any, Outcome] | None: ...


def distinct_matmuls(graph: Graph) -> Iterator[tuple[FusedMatmul, Projection]]:
    """One fused operation of each shape and format, with its matrices stacked into one."""
    seen = set()
    fused = fuse(simplify(graph, graph.max_context))
    for op in (*fused.body.find(FusedMatmul), *fused.head.find(FusedMatmul)):
        if isinstance(op, FusedExperts):
            continue
        first = op.projections[0]
        forms = tuple((p.rows, format_of(p.matrix)) for p in op.projections)
        if (key := (forms, first.transform.act_bits, can_fuse_input(op))) not in seen:
            seen.add(key)
            yield op, replace(first, matrix=_stacked([p.matrix for p in op.projections]), bias=None)


def _stacked(matrices: list[Matrix]) -> Matrix:
    """A file's own types keep the layout that they have in a model."""
    raw = [matrix for matrix in matrices if isinstance(matrix, DeferredMatrix) and matrix.raw]
    if not raw or any(matrix.raw and matrix.raw.tables for matrix in raw):
        return stack(matrices)
    return raw[0] if len(raw) == 1 else stack_raw(raw)


def search(bench: Bench, device: Capabilities) -> Outcome:
    """Searches the SPIR-V kernels, starting from each tier's default."""
    possible = list(candidates(bench.problem, device))
    defaults = default_configs(bench.problem, device)
    return climb(bench, defaults, lambda best: [c for c in possible if _is_near(c, best)])


def climb(
    bench: Bench, fresh: list[KernelConfig], near: Callable[[KernelConfig], list[KernelConfig]]
) -> Outcome:
    """Starts from `fresh`, the default first, and moves to the best neighbour while that pays.

    A close second kernel climbs too. Every round times the default and the leaders again, so
    clocks that drift favour nobody.
    """
    default, best, runner_up = fresh[0], None, None
    right: dict[KernelConfig, bool] = {}
    times: dict[KernelConfig, float] = {}
    for _ in range(_MAX_MOVES + 1):
        with suppress(KernelError):  # the checks find out which it was
            bench.compile(fresh)
        right |= {config: _works(bench, config) for config in fresh}
        wanted = dict.fromkeys([best or default, default, runner_up or default, *fresh])
        if not (timed := [config for config in wanted if right[config]]):
            raise DeviceError(f"no kernel compiles and is right for {bench.problem.format}")
        times = dict(zip(timed, bench.seconds(timed, _WARM_SECONDS), strict=True))
        before, leader = (best, runner_up), min(times, key=times.__getitem__)
        best = leader if times[leader] < _MOVE_BELOW * times[timed[0]] else timed[0]
        runner_up = _runner_up(times, best)
        if best == before[0] and runner_up in (None, before[1]):
            break
        fresh = [c for start in (best, runner_up) if start for c in near(start) if c not in right]
    assert best is not None
    wrong = [config for config, good in right.items() if not good]
    return Outcome(default, times.get(default, float("nan")), best, times[best], len(right), wrong)


def _works(bench: Bench, config: KernelConfig) -> bool:
    try:
        return bench.is_right(config)
    except KernelError:
        return False


def _runner_up(times: dict[KernelConfig, float], best: KernelConfig) -> KernelConfig | None:
    """The fastest of the other kernels, if other settings might make it win."""
    limit = _RUNNER_UP_BELOW * times[best]
    close = [c for c, seconds in times.items() if c.pipeline != best.pipeline and seconds < limit]
    return min(close, key=times.__getitem__, default=None)


def _is_near(config: KernelConfig, other: KernelConfig) -> bool:
    """Whether at most two settings differ, by one step each. Tiles trade one size for another."""
    if config.pipeline != other.pipeline:
        return False
    tunable, settings = pipeline(config.pipeline).tunable, dict(other.settings)
    steps = [abs(tunable[k].index(v) - tunable[k].index(settings[k])) for k, v in config.settings]
    return max(steps) <= 1 and sum(steps) <= 2
