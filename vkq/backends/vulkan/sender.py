"""Writes to device memory in the queue's order, so that the host need not wait for the queue."""

from functools import partial
from typing import Any

import numpy as np

from vkq.backends.vulkan.logical import LogicalDevice, Submission
from vkq.backends.vulkan.memory import Heap, record_copy
from vkq.dispatch.tasks import Range


class Sender:
    """Writes one range again and again, through host memory of its own."""

    def __init__(self, device: LogicalDevice, heap: Heap, target: Range) -> None:
        self._device, self._target = device, target
        self._source, self._host = heap.mapped(target.size)
        self._copies: dict[int, Submission] = {}  # by their sizes
        self._fence: Any = None  # of the last copy

    def send(self, array: np.ndarray) -> None:
        """Waits only for the last copy. What follows the array in the range is undefined."""
        fence, self._fence = self._fence, None  # first, as a fence can be waited for only once
        if fence is not None:
            self._device.wait(fence)
        self._host[: array.nbytes] = array.reshape(-1).view(np.uint8)
        size = min(1 << array.nbytes.bit_length(), self._target.size)  # so that few are recorded
        if size not in self._copies:
            with self._device.recording() as commands:
                record_copy(commands, self._source.part(0, size), self._target)
            self._copies[size] = Submission([commands])
        self._fence = self._device.submit(self._copies[size])

    def close(self) -> None:
        while self._copies:
            self._device.when_idle(partial(self._device.free, self._copies.popitem()[1]))
