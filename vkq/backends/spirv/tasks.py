"""Tasks for SPIR-V kernels: their arguments are bindings and push constants."""

import struct
from collections.abc import Iterable, Mapping

from vkq.backends.spirv.pipelines import pipeline
from vkq.dispatch.tasks import Cost, Grid, Range, Task

BINDINGS = 8  # every device has so many storage buffers, or is refused

Constants = dict[str, int | float]


def spirv_task(
    kernel: str,
    constants: Mapping[str, int | float],
    bindings: Mapping[str, Range],
    grid: Grid,
    push: Mapping[str, int | float] | None = None,
    label: str = "",
    cost: Cost = Cost(),
) -> Task:
    """A task for a SPIR-V kernel.

    The module says which bindings are written. Leave out those that go unused.
    """
    written = pipeline(kernel).written
    reads = tuple(at for name, at in bindings.items() if name not in written)
    writes = tuple(at for name, at in bindings.items() if name in written)
    arguments = {**bindings, **(push or {})}
    return Task(kernel, constants, grid, arguments, reads, writes, label or kernel, cost)


def bindings_of(task: Task) -> dict[str, Range]:
    return {name: at for name, at in task.arguments.items() if isinstance(at, Range)}


def push_of(task: Task) -> Constants:
    return {name: value for name, value in task.arguments.items() if not isinstance(value, Range)}


def changed(task: Task, constants: Constants, **more: Range) -> Task:
    """The task with these constants and bindings, besides or in place of its own."""
    constants, bindings = {**task.constants, **constants}, bindings_of(task) | more
    return spirv_task(
        task.kernel, constants, bindings, task.grid, push_of(task), task.label, task.cost
    )


def slots_of(task: Task) -> list[Range]:
    """A range for every binding. An unused one repeats another of its kind: no new hazard."""
    module, slots = pipeline(task.kernel), [task.reads[0]] * BINDINGS
    for name in module.written:
        slots[module.bindings[name]] = task.writes[0]
    for name, at in bindings_of(task).items():
        slots[module.bindings[name]] = at
    return slots


def push_bytes(task: Task) -> bytes:
    return words(task.arguments.get(name, 0) for name in pipeline(task.kernel).push)


def words(values: Iterable[int | float]) -> bytes:
    codes = ((v, "<f" if isinstance(v, float) else "<i" if v < 0 else "<I") for v in values)
    return b"".join(struct.pack(code, value) for value, code in codes)
