"""Holds each task to a device's limits. A driver need not: past them, anything may happen."""

from functools import lru_cache

from vkq.backends.spirv import reflection
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import Pipeline, pipeline
from vkq.backends.spirv.tasks import BINDINGS
from vkq.dispatch.tasks import Task
from vkq.errors import DeviceLimitError

PUSH_BYTES = 128  # Vulkan requires so many

Specialization = tuple[tuple[int, int | float], ...]  # constants, by id


def subgroup_of(task: Task, device: Capabilities) -> int:
    """The device's size, unless the task asks for a wider one."""
    return int(task.constants.get("SUBGROUP", device.subgroup))


def specialization(task: Task, device: Capabilities) -> Specialization:
    values = {**task.constants, "SUBGROUP": subgroup_of(task, device), "ON_CPU": not device.is_gpu}
    traits = {
        "FLUSHES_HALVES": device.flushes_halves,
        "SIGNED_DOT": device.family.signed_dot,
        "FEW_REGISTERS": device.family.has_few_registers,
        "ANY_ROUNDING": not device.family.rounds_to_nearest,
    }
    values |= {name: True for name, holds in traits.items() if holds}
    return tuple(
        (i, values[name]) for name, i in pipeline(task.kernel).constants.items() if name in values
    )


@lru_cache(1024)
def shared_bytes(module: Pipeline, constants: Specialization) -> int:
    return reflection.shared_bytes(module.code, dict(constants))


def require_within(task: Task, constants: Specialization, device: Capabilities) -> None:
    module, threads, ranges = (
        pipeline(task.kernel),
        task.constants["THREADS"],
        task.reads + task.writes,
    )
    needs = (
        ("threads in a workgroup", threads, device.threads),
        ("bytes of shared memory", shared_bytes(module, constants), device.shared_bytes),
        ("workgroups on an axis", max(task.grid), device.groups),
        ("bytes in a binding", max(at.size for at in ranges), device.binding_bytes),
        ("storage buffers", max(module.bindings.values()) + 1, BINDINGS),
        ("bytes of push constants", 4 * len(module.push), PUSH_BYTES),
    )
    faults = [f"{n} {what}, of at most {most}" for what, n, most in needs if n > most]
    if lacking := module.features - device.features:
        faults.append(" and ".join(sorted(lacking)))
    elif "subgroups" in module.features and threads % (size := subgroup_of(task, device)):
        faults.append(f"{threads} threads to fill subgroups of {size}")
    if any(at.offset % device.alignment for at in ranges):
        faults.append(f"a binding that is not aligned to {device.alignment} bytes")
    if faults:
        raise DeviceLimitError(f"{task.label} is beyond this device's limits: it needs {faults[0]}")
