"""The memory and programs of one model or one matmul, released together."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.vulkan.fallback import after_failure
from vkq.backends.vulkan.kernels import Kernels
from vkq.backends.vulkan.logical import LogicalDevice
from vkq.backends.vulkan.memory import Heap, Transfers
from vkq.backends.vulkan.program import Program
from vkq.backends.vulkan.sender import Sender
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError, KernelError

_log = logging.getLogger(__name__)


class Workspace:
    def __init__(self, device: LogicalDevice, kernels: Kernels, transfers: Transfers) -> None:
        self.device, self.kernels, self.transfers = device, kernels, transfers
        self.heap = Heap(device, transfers)
        self.closed = False
        self._programs: list[Program] = []
        self._senders: dict[Range, Sender] = {}

    def program(self, waves: Sequence[Wave], stamp_every: int = 0) -> Program:
        """A program that the caller closes."""
        return Program(self.device, self.kernels, self.heap, waves, stamp_every)

    def record(self, waves: Sequence[Wave]) -> Program:
        """A program that lasts as long as the workspace."""
        self._programs.append(self.program(waves))
        return self._programs[-1]

    def record_best(self, plan: Callable[[Capabilities], Sequence[Wave]]) -> Program:
        """Records the planned waves.

        If the driver cannot build a kernel, they are planned again without it.
        """
        caps, kernels = self.device.capabilities, self.kernels
        while True:
            try:
                return self.record(plan(caps))
            except KernelError as error:
                lesser = kernels.may_fall_back and after_failure(caps, error.kernel)
                if not lesser:
                    raise
                caps, lost = lesser
                if error.kernel not in kernels.reported:
                    kernels.reported.add(error.kernel)
                    failure = f"{error.kernel} {error.fault} on {self.device.physical.description}"
                    _log.warning("%s, so that step does without %s", failure, lost)

    def send(self, target: Range, array: np.ndarray) -> None:
        if target not in self._senders:
            self._senders[target] = Sender(self.device, self.heap, target)
        self._senders[target].send(array)

    def require_open(self) -> None:
        """Raises if the workspace is closed, as freed handles would crash the driver."""
        if self.closed:
            raise DeviceError("the model's device is closed: load the model again")

    def close(self) -> None:
        with self.device.lock:
            if not self.closed:
                self.closed = True
                for program in self._programs:
                    program.close()
                for sender in self._senders.values():
                    sender.close()
                self.heap.close()

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
