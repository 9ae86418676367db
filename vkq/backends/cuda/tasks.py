"""Tasks for CUDA kernels, and their launches once scratch memory is placed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vkq.backends.cuda.arguments import Out
from vkq.backends.cuda.blas import Gemm
from vkq.backends.cuda.gpu import Work
from vkq.backends.cuda.launch import Kernel, Launch, Pointer
from vkq.backends.cuda.memory import pointer_to
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.tasks import Buffer, Grid, Range, Task

_ALIGNMENT = 256
_GEMM = "cublas"
# Stands for cuBLAS's workspace. Every call writes it, so no two share a wave.
_GEMM_WORKSPACE = Buffer(1).whole()
# Kernels read a step's rows before they wait, so none may start while one of these still runs.
_CHANGING_ROWS = ("sample", "draft_cycle")


def cuda_task(
    kernel: str,
    constants: dict[str, int],
    grid: Grid,
    threads: int,
    shared_bytes: int = 0,
    **arguments: Any,
) -> Task:
    """A task for a CUDA kernel.

    The arguments have the C function's names and order, with `Range` or `Out` for pointers. The
    kernel gets THREADS as a constant. It must be one that can start early.
    """
    flat = list(_flat(tuple(arguments.values())))
    reads = tuple(one for one in flat if isinstance(one, Range))
    writes = tuple(one.at for one in flat if isinstance(one, Out))
    constants = constants | {"THREADS": threads}
    return Task(
        kernel, constants, grid, arguments, reads, writes, kernel, shared_bytes=shared_bytes
    )


def gemm_task(**fields: Any) -> Task:
    """A call of cuBLAS, from the fields of a `Gemm`."""
    task = cuda_task(_GEMM, {}, (1, 1, 1), 0, **fields)
    return replace(task, writes=(*task.writes, _GEMM_WORKSPACE))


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
        """The launches, with their scratch memory placed.

        With `early`, a kernel may start before those that it follows have ended.
        """

        def placed(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(placed, argument))
            at = argument.at if isinstance(argument, Out) else argument
            if not isinstance(at, Range):
                return at
            if at.buffer.place is None:
                return scratch + (self._offsets[at.buffer] + at.offset)
            return pointer_to(at)

        def work(task: Task, before: range) -> Work:
            values = placed(tuple(task.arguments.values()))
            if task.kernel == _GEMM:
                return Gemm(**dict(zip(task.arguments, values, strict=True)))
            kernel, threads = (
                Kernel.of(task.kernel, **task.constants),
                int(task.constants["THREADS"]),
            )
            starts_early = early and not any(tasks[i].kernel in _CHANGING_ROWS for i in before)
            return Launch(kernel, task.grid, threads, values, task.shared_bytes, starts_early)

        tasks = [task for wave in self._waves for task in wave]
        return [work(task, before) for task, before in zip(tasks, self.edges, strict=True)]


def _flat(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _flat(argument) if isinstance(argument, tuple) else [argument]
