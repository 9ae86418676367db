"""Which of a device's kinds of memory to use for what, and how much is free."""

import math
from dataclasses import dataclass
from typing import Literal

from vkq.backends.host_memory import device_memory_setting, free_on_host, pinnable_on_host
from vkq.backends.vulkan.loader import ffi, lib, vk
from vkq.backends.vulkan.physical import PhysicalDevice

LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_ORDINARY = LOCAL | VISIBLE | COHERENT | CACHED  # any other flag needs a feature, or an image

# "device" is for kernels, "staging" for copies, and "polled" is read by the host with no flushes.
# "host" holds the weights that a discrete card reads over the bus.
Use = Literal["device", "staging", "polled", "host"]

_WISHES = {
    # Reading uncached memory is slow, and on phones the cached kind is often not coherent.
    "staging": (VISIBLE | CACHED | COHERENT, VISIBLE | CACHED, VISIBLE | COHERENT),
    "polled": (VISIBLE | CACHED | COHERENT, VISIBLE | COHERENT),
}
# Where memory is shared with the host, every kind is as near, so a full heap gives way to the next.
_UNIFIED = (LOCAL | VISIBLE | COHERENT, LOCAL | VISIBLE, LOCAL, VISIBLE | COHERENT, 0)


@dataclass(frozen=True)
class MemoryType:
    index: int
    flags: int
    heap: int


@dataclass(frozen=True)
class MemoryHeap:
    size: int
    free: int  # for this process, as far as the driver knows
    is_local: bool


def memory_of(physical: PhysicalDevice) -> tuple[list[MemoryType], list[MemoryHeap]]:
    budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    known = "VK_EXT_memory_budget" in physical.extensions
    chain = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget if known else None)
    lib.vkGetPhysicalDeviceMemoryProperties2(physical.handle, ffi.addressof(chain))
    found = chain.memoryProperties
    types = [
        MemoryType(index, one.propertyFlags, one.heapIndex)
        for index, one in enumerate(found.memoryTypes[0 : found.memoryTypeCount])
        if not one.propertyFlags & ~_ORDINARY
    ]
    heaps = [
        MemoryHeap(
            one.size,
            max((budget.heapBudget[index] or one.size) - budget.heapUsage[index], 0),
            bool(one.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
        )
        for index, one in enumerate(found.memoryHeaps[0 : found.memoryHeapCount])
    ]
    return types, heaps


def preferences(types: list[MemoryType], use: Use, is_discrete: bool) -> list[MemoryType]:
    """The memory types to try for this use, in order."""
    if use == "device" and is_discrete:  # weights across the bus would be slow, in silence
        return [one for one in types if one.flags & LOCAL][:1] or types
    if use == "host":  # mappable memory may be the card's own, which these weights are to spare
        return preferences([one for one in types if not one.flags & LOCAL] or types, "polled", True)
    wishes = _UNIFIED if use == "device" else _WISHES[use]
    return list(dict.fromkeys(one for wish in wishes for one in types if one.flags & wish == wish))


def free_bytes(physical: PhysicalDevice) -> int:
    """The bytes of device memory that a model may take."""
    if (setting := device_memory_setting()) is not None:
        return setting
    heaps = memory_of(physical)[1]
    if physical.is_discrete:
        return max(heap.free for heap in heaps if heap.is_local)
    on_device, on_host = sum(heap.free for heap in heaps), free_on_host()
    if not physical.capabilities.is_gpu:  # its heap's size may be a mere constant
        return on_host or on_device
    # Of several heaps, one may be set aside where the system doesn't count it.
    return min(on_device, on_host or on_device) if len(heaps) == 1 else on_device


def free_host_bytes(physical: PhysicalDevice) -> float | None:
    """The bytes of host memory that a discrete card may take. Any other has no second pool."""
    if not physical.is_discrete:
        return None
    heaps = [heap.free for heap in memory_of(physical)[1] if not heap.is_local]
    return min(pinnable_on_host(), max(heaps, default=math.inf))
