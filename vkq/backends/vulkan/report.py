"""The report of `vkq devices --check`."""

from vkq.backends.vulkan.memory_types import free_bytes, memory_of
from vkq.backends.vulkan.physical import PhysicalDevice
from vkq.backends.vulkan.self_test import examine, run_probes
from vkq.dispatch.footprint import format_bytes
from vkq.errors import KernelError


def report(physical: PhysicalDevice) -> tuple[list[str], str | None]:
    """Tests every tier afresh. Returns the lines, and what failed."""
    lines, faults = _facts(physical), []
    for tier in physical.capabilities.tiers:
        for outcome in run_probes(physical, physical.capabilities.up_to(tier)):
            result = f"FAILED ({' '.join(outcome.failure)})" if outcome.failure else "ok"
            kernels = f" [{', '.join(outcome.kernels)}]" if outcome.kernels else ""
            lines.append(f"{tier} tier, {outcome.probe}: {result}{kernels}")
            faults += [" ".join(outcome.failure)] if outcome.failure else []
    try:
        note = examine(physical).note
    except KernelError as error:
        note = str(error)
    return [*lines, note] if note else lines, "; ".join(dict.fromkeys(faults)) or note


def _facts(physical: PhysicalDevice) -> list[str]:
    caps, driver = physical.capabilities, physical.driver
    heaps = [format_bytes(heap.size) + " local" * heap.is_local for heap in memory_of(physical)[1]]
    features = sorted(caps.features)
    if "subgroups" in features:
        features[features.index("subgroups")] += f" of {caps.subgroup}"
    return [
        f"driver: {driver.name}, Vulkan {driver.api} ({physical.identity})",
        f"family: {caps.family.name}",
        f"features: {', '.join(features) or 'none'}",
        f"limits: {caps.threads} threads, {caps.shared_bytes >> 10} KiB shared, "
        f"{format_bytes(caps.binding_bytes)} a binding, {caps.groups} groups, "
        f"{physical.timestamp_bits}-bit timestamps",
        f"memory: {'discrete' if physical.is_discrete else 'unified'}, heaps of "
        f"{', '.join(heaps)}; {format_bytes(free_bytes(physical))} free",
    ]
