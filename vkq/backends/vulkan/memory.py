"""Device memory, and copies to and from it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkq.backends.vulkan import memory_types
from vkq.backends.vulkan.loader import NULL, check, create, ffi, lib, vk
from vkq.backends.vulkan.logical import LogicalDevice, Submission
from vkq.backends.vulkan.memory_types import COHERENT, VISIBLE, Use
from vkq.dispatch.pools import Pools
from vkq.dispatch.tasks import Buffer, Copies, Range, Writes
from vkq.errors import DeviceMemoryError
from vkq.weights.packed import round_up

_STAGING_BYTES = 16 << 20
_MIN_SLAB, _MAX_SLAB = 4 << 20, 8 << 20  # that small ranges share
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_TO_THE_END = 2**64 - 1  # VK_WHOLE_SIZE
_NOT_MAPPED = np.empty(0, np.uint8)


class Slab:
    """One allocation with one buffer over it. If the host can reach it directly, that is `host`."""

    def __init__(self, device: LogicalDevice, size: int, use: Use = "device") -> None:
        self._device, self.size, self.used = device, size, 0
        self.host, self._memory = _NOT_MAPPED, NULL
        self.buffer = create(
            "Buffer", device.handle, vk.VkBufferCreateInfo(size=size, usage=_USAGE)
        )
        try:
            flags = self._allocate(use)
            check(
                lib.vkBindBufferMemory(device.handle, self.buffer, self._memory, 0), "bind memory"
            )
            self._coherent = bool(flags & COHERENT)
            if use != "device":
                self._map()
            elif flags & VISIBLE and not device.physical.is_discrete:
                with suppress(DeviceMemoryError):  # then it is written through the staging buffer
                    self._map()
        except BaseException:
            self.close()
            raise

    def whole(self) -> Range:
        return Buffer(self.size, Place(self, 0)).whole()

    def write(self, start: int, data: np.ndarray) -> None:
        """Writes through the host's mapping. No queued work may be using the slab."""
        # A cache line that is only partly written would carry stale bytes back with it.
        self._synchronize(lib.vkInvalidateMappedMemoryRanges, start, len(data))
        self.host[start : start + len(data)] = data
        self._synchronize(lib.vkFlushMappedMemoryRanges, start, len(data))

    def read(self, start: int, size: int) -> np.ndarray:
        self._synchronize(lib.vkInvalidateMappedMemoryRanges, start, size)
        return self.host[start : start + size]

    def close(self) -> None:
        self.host = _NOT_MAPPED
        lib.vkDestroyBuffer(self._device.handle, self.buffer, NULL)
        lib.vkFreeMemory(self._device.handle, self._memory, NULL)

    def _allocate(self, use: Use) -> int:
        """Allocates the slab's memory, and returns the flags of the type that it got."""
        device, physical = self._device.handle, self._device.physical
        needs, memory = ffi.new("VkMemoryRequirements*"), ffi.new("VkDeviceMemory*")
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        types, heaps = memory_types.memory_of(physical)
        allowed = [one for one in types if needs.memoryTypeBits >> one.index & 1]
        kinds = memory_types.preferences(allowed, use, physical.is_discrete)
        # Some drivers let a heap be overfilled, and then page it, so those with room come first.
        kinds.sort(key=lambda kind: heaps[kind.heap].free < needs.size)
        result = vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
        for kind in (kind for kind in kinds if needs.size <= heaps[kind.heap].size):
            info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind.index)
            result = lib.vkAllocateMemory(device, ffi.addressof(info), NULL, memory)
            if result == vk.VK_SUCCESS:
                self._memory = memory[0]
                break
        check(result, f"allocate {self.size / 2**20:.0f} MiB")
        return kind.flags

    def _map(self) -> None:
        pointer = ffi.new("void**")
        result = lib.vkMapMemory(self._device.handle, self._memory, 0, _TO_THE_END, 0, pointer)
        check(result, "map memory")
        self.host = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

    def _synchronize(self, function: Any, start: int, size: int) -> None:
        if self._coherent or not size:
            return
        unit = self._device.physical.flush_bytes
        first, end = start // unit * unit, round_up(start + size, unit)
        span = vk.VkMappedMemoryRange(
            memory=self._memory, offset=first, size=end - first if end <= self.size else _TO_THE_END
        )
        check(function(self._device.handle, 1, ffi.addressof(span)), "flush memory")


@dataclass(frozen=True)
class Place:
    slab: Slab
    offset: int


def locate(at: Range) -> tuple[Any, int]:
    """The VkBuffer that holds a range, and the offset in it."""
    place: Place = at.buffer.place
    return place.slab.buffer, place.offset + at.offset


class Transfers:
    """Copies between the host and the device.

    Each call returns when its copies are done. Memory that the host can reach is written directly.
    The rest goes through one staging buffer.
    """

    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        self._slab: Slab | None = None

    @property
    def _staging(self) -> Slab:
        self._slab = self._slab or Slab(self._device, _STAGING_BYTES, "staging")
        return self._slab

    def write(self, writes: Writes, copies: Copies = ()) -> None:
        """Writes each array at the start of its range, and copies from ranges to ranges."""
        pending, used = list(copies), 0
        with self._device.lock:
            self._device.finish()
            for target, array in writes:
                data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                assert len(data) <= target.size
                place: Place = target.buffer.place
                if len(place.slab.host):
                    place.slab.write(place.offset + target.offset, data)
                    continue
                for start in range(0, len(data), _STAGING_BYTES):
                    part = data[start : start + _STAGING_BYTES]
                    if used + len(part) > _STAGING_BYTES:
                        self._copy(pending)
                        pending, used = [], 0
                    self._staging.write(used, part)
                    source = self._staging.whole().part(used, len(part))
                    pending.append((source, target.part(start, len(part))))
                    used += len(part)
            self._copy(pending)

    def read(self, source: Range) -> np.ndarray:
        """Reads a range through the staging buffer, as the host reads kernels' memory slowly."""
        out = np.empty(source.size, np.uint8)
        with self._device.lock:
            for start in range(0, source.size, _STAGING_BYTES):
                size = min(_STAGING_BYTES, source.size - start)
                self._copy([(source.part(start, size), self._staging.whole())])
                out[start : start + size] = self._staging.read(0, size)
        return out

    def clear(self, target: Range) -> None:
        with self._device.recording() as commands:
            lib.vkCmdFillBuffer(commands, *locate(target), round_up(target.size, 4), 0)
        self._device.run_once(Submission([commands]))

    def _copy(self, copies: Copies) -> None:
        if copies:
            with self._device.recording() as commands:
                for source, target in copies:
                    record_copy(commands, source, target)
            self._device.run_once(Submission([commands]))

    def close(self) -> None:
        if self._slab:
            self._device.when_idle(self._slab.close)


def record_copy(commands: Any, source: Range, target: Range) -> None:
    (source_buffer, start), (target_buffer, end) = locate(source), locate(target)
    region = ffi.new("VkBufferCopy*", [start, end, source.size])
    lib.vkCmdCopyBuffer(commands, source_buffer, target_buffer, 1, region)


class Heap:
    """Memory that is freed all at once. Small ranges share allocations: drivers allow few."""

    def __init__(self, device: LogicalDevice, transfers: Transfers, use: Use = "device") -> None:
        self._device, self._transfers, self._use = device, transfers, use
        self._on_host: Heap | None = None
        self._slabs: list[Slab] = []
        self._pools = Pools(lambda size: self._full_slab(size, use))
        self._arenas: list[Range] = []

    @property
    def allocated(self) -> int:
        return sum(slab.size for slab in self._slabs)

    def allocate(self, size: int) -> Range:
        padded = round_up(size, self._device.capabilities.alignment)
        roomy = min(max(self.allocated // 4, _MIN_SLAB), _MAX_SLAB)
        if 4 * padded > roomy:  # it would leave a large gap in a slab of mixed sizes
            return Buffer(size, Place(*self._pools.take(padded))).whole()
        slab = next((slab for slab in self._slabs if slab.used + padded <= slab.size), None)
        if slab is None:
            self._slabs.append(slab := Slab(self._device, roomy, self._use))
        slab.used += padded
        return Buffer(size, Place(slab, slab.used - padded)).whole()

    def zeros(self, size: int) -> Range:
        at = self.allocate(size)
        self._transfers.clear(at)
        return at

    def upload(self, arrays: Sequence[np.ndarray]) -> Range:
        starts = np.cumsum([0] + [array.nbytes for array in arrays]).tolist()
        at = self.allocate(starts[-1])
        self._transfers.write(
            [
                (at.part(start, array.nbytes), array)
                for start, array in zip(starts, arrays, strict=False)
            ]
        )
        return at

    def write(self, writes: Writes, copies: Copies = ()) -> None:
        self._transfers.write(writes, copies)

    def read(self, at: Range) -> np.ndarray:
        return self._transfers.read(at)

    def on_host(self) -> "Heap":
        if not self._device.physical.is_discrete:
            return self
        self._on_host = self._on_host or Heap(self._device, self._transfers, "host")
        return self._on_host

    def mapped(self, size: int) -> tuple[Range, np.ndarray]:
        slab = self._full_slab(size, "polled")
        return slab.whole(), slab.host

    def arena(self, size: int) -> Range:
        """The scratch space. Programs never run side by side, so they share it."""
        if not self._arenas or self._arenas[-1].size < size:
            self._arenas.append(self.allocate(max(size, 4)))
        return self._arenas[-1]

    def close(self) -> None:
        if self._on_host:
            self._on_host.close()
        while self._slabs:
            self._device.when_idle(self._slabs.pop().close)

    def _full_slab(self, size: int, use: Use) -> Slab:
        slab = Slab(self._device, size, use)
        slab.used = size
        self._slabs.append(slab)
        return slab
