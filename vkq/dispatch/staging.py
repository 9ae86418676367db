"""Copies experts from host memory to the device, for a step that would read them many times.

Matmuls read an expert once for each choice, or for each tile of choices. With more choices than
experts it is cheaper to bring them all over the bus once. The kernels stay the same, and so do the
results.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from vkq.dispatch.tasks import Buffer, Memory, Range, Task
from vkq.graph.ops import Experts

Copy = Callable[[Range, Range], Task]  # from, to


class ExpertStaging:
    """One buffer on the device, which all shards use in turn.

    It is not scratch: nothing would then order the copies, and all would land in the first wave.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._on_host: set[Buffer] = set()

    def add(self, shards: Iterable[Range]) -> None:
        """Takes note of shards in host memory. All are added before any step is planned."""
        self._on_host |= {at.buffer for at in shards}

    def staged(
        self, tasks: Sequence[Task], experts: Experts, tokens: int, copy: Copy
    ) -> list[Task]:
        """The tasks, with a copy before each that reads host memory, if the step is that large."""
        if tokens * experts.used <= experts.count:
            return list(tasks)
        return [each for task in tasks for each in self._with_copy(task, copy)]

    def _with_copy(self, task: Task, copy: Copy) -> Iterator[Task]:
        shard = next((at.buffer for at in task.reads if at.buffer in self._on_host), None)
        if shard is None:
            yield task
            return

        def moved(argument: Any) -> Any:
            if isinstance(argument, Range) and argument.buffer is shard:
                return self._buffer.part(argument.offset, argument.size)
            if hasattr(argument, "_make"):  # a structure of CUDA's
                return argument._make(map(moved, argument))
            return argument

        yield copy(shard.whole(), moved(shard.whole()))
        arguments = {name: moved(argument) for name, argument in task.arguments.items()}
        yield replace(task, arguments=arguments, reads=tuple(map(moved, task.reads)))

    @cached_property
    def _buffer(self) -> Range:
        return self._memory.allocate(max(shard.size for shard in self._on_host))
