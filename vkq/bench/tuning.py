"""Searches tiers, tile sizes and splits for the fastest kernel that is right."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vkq.dispatch.capabilities import Capabilities
from vkq.dispatch.layout import format_of
from vkq.dispatch.linear import can_fuse_input
from vkq.dispatch.pipelines import pipeline
from vkq.dispatch.products import Choice, candidates, default_choices
from vkq.errors import DeviceError
from vkq.graph.fusion import fuse
from vkq.graph.ops import Graph, Linear
from vkq.planes.projection import Projection, stack

_WORTH_A_MOVE = 0.98  # smaller gains are within the noise
_WORTH_A_LOOK = 1.25  # another kernel that is this close may win with other settings
_MOST_MOVES = 4
_WARM_SECONDS = 0.4


class Bench(Protocol):
    product: Any

    def compile(self, choices: Sequence[Choice]) -> None: ...

    def is_right(self, choice: Choice) -> bool: ...

    def seconds(self, choices: Sequence[Choice], warm: float) -> list[float]: ...


@dataclass(frozen=True)
class Outcome:
    default: Choice
    default_seconds: float
    best: Choice
    best_seconds: float
    tried: int
    wrong: list[Choice]


def distinct_linears(graph: Graph) -> Iterator[tuple[Linear, Projection]]:
    """One fused operation of each shape and format, with its matrices stacked into one."""
    seen = set()
    for op in (*fuse(graph).body, graph.head):
        if isinstance(op, Linear):
            first = op.projections[0]
            forms = tuple((p.rows, format_of(p.matrix)) for p in op.projections)
            if (key := (forms, first.transform.act_bits, can_fuse_input(op))) not in seen:
                seen.add(key)
                matrix = stack([p.matrix for p in op.projections])
                yield op, replace(first, matrix=matrix, bias=None)


def search(bench: Bench, device: Capabilities) -> Outcome:
    """Among the SPIR-V kernels, from each tier's default."""
    possible = list(candidates(bench.product, device))
    defaults = default_choices(bench.product, device)
    return climb(bench, defaults, lambda best: [c for c in possible if _is_near(c, best)])


def climb(bench: Bench, fresh: list[Choice], near: Callable[[Choice], list[Choice]]) -> Outcome:
    """Starts from `fresh`, the default first, and moves to the best neighbour while that pays.

    Every round times the default and the leader again, so clocks that drift favour nobody.
    """
    default, best = fresh[0], None
    right: dict[Choice, bool] = {}
    times: dict[Choice, float] = {}
    for _ in range(_MOST_MOVES + 1):
        bench.compile(fresh)
        right |= {choice: bench.is_right(choice) for choice in fresh}
        racing = [c for c in dict.fromkeys([best or default, default, *fresh]) if right[c]]
        if not racing:
            raise DeviceError(f"every kernel gives wrong results for {bench.product.format}")
        times = dict(zip(racing, bench.seconds(racing, _WARM_SECONDS), strict=True))
        leader = min(times, key=times.__getitem__)
        if times[leader] < _WORTH_A_MOVE * times[racing[0]]:
            best = leader
        elif best is not None:
            break
        best = best or racing[0]
        rivals = [c for c in times if c.pipeline != best.pipeline]
        close = [c for c in rivals if times[c] < _WORTH_A_LOOK * times[best]]
        starts = best, *sorted(close, key=times.__getitem__)[:1]
        fresh = [choice for start in starts for choice in near(start) if choice not in right]
    assert best is not None
    wrong = [choice for choice, good in right.items() if not good]
    return Outcome(default, times.get(default, float("nan")), best, times[best], len(right), wrong)


def _is_near(choice: Choice, other: Choice) -> bool:
    """At most two settings differ, by one step each: tiles often trade one size for another."""
    if choice.pipeline != other.pipeline:
        return False
    tunable, settings = pipeline(choice.pipeline).tunable, dict(other.settings)
    steps = [abs(tunable[k].index(v) - tunable[k].index(settings[k])) for k, v in choice.settings]
    return max(steps) <= 1 and sum(steps) <= 2
