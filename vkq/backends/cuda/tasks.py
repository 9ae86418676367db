"""Launches whose pointers are still ranges, so that hazards can be found and scratch placed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vkq.backends.cuda.blas import Gemm
from vkq.backends.cuda.gpu import Work
from vkq.backends.cuda.launch import Kernel, Launch, Pointer
from vkq.backends.cuda.memory import pointer_to
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.tasks import Range

_ALIGNMENT = 256


@dataclass(frozen=True)
class Out:
    """Marks an argument that the task writes."""

    at: Range


@dataclass(frozen=True, eq=False)
class Task:
    """`arguments` may hold `Range` and `Out` where a launch has pointers, in structures too."""

    make: Callable[[tuple[Any, ...]], Work]
    arguments: tuple[Any, ...]

    @property
    def reads(self) -> list[Range]:
        return [one for one in _flat(self.arguments) if isinstance(one, Range)]

    @property
    def writes(self) -> list[Range]:
        return [one.at for one in _flat(self.arguments) if isinstance(one, Out)]


def kernel_task(
    name: str,
    constants: dict[str, int],
    blocks: tuple[int, int, int],
    threads: int,
    *arguments: Any,
    shared_bytes: int = 0,
) -> Task:
    """The kernel gets THREADS as a constant. It must be one that can start early."""
    kernel = Kernel.of(name, **constants | {"THREADS": threads})
    return Task(lambda placed: Launch(kernel, blocks, threads, placed, shared_bytes), arguments)


class Program:
    """Waves as the nodes and edges of a graph. Scratch memory is reused only across an edge."""

    def __init__(self, waves: Sequence[Sequence[Task]]) -> None:
        self._waves = waves
        self._offsets, self.scratch_bytes = plan_scratch(waves, _ALIGNMENT)

    @property
    def edges(self) -> list[range]:
        """For each work, the ones that it follows."""
        edges: list[range] = []
        before = range(0)
        for wave in self._waves:
            edges += [before] * len(wave)
            before = range(before.stop, len(edges))
        return edges

    def works(self, scratch: Pointer, early: bool = True) -> list[Work]:
        """With `early`, a kernel that follows just one other may start before that has ended."""

        def placed(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(placed, argument))
            at = argument.at if isinstance(argument, Out) else argument
            if not isinstance(at, Range):
                return at
            if at.buffer.place is None:
                return scratch + (self._offsets[at.buffer] + at.offset)
            return pointer_to(at)

        works = [task.make(placed(task.arguments)) for wave in self._waves for task in wave]
        return [
            work if isinstance(work, Gemm) else replace(work, early=early and len(before) <= 1)
            for work, before in zip(works, self.edges, strict=True)
        ]


def _flat(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _flat(argument) if isinstance(argument, tuple) else [argument]
