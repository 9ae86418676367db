"""What the runner asks of a device. This seam is private: plugins implement backends/base.py."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from vkq.dispatch.lowering import Lowering
from vkq.dispatch.steps import StepKey
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave

STEPS_IN_FLIGHT = 2  # so the device has its next step while the host reads this one's token

Plan = Callable[[Lowering[Any]], Sequence[Wave]]


class Program(Protocol):
    """A recorded step.

    `positions` is how many a row attends to, and `live` the share of the recorded rows in use.
    They tell how long a run will take, and change no result.
    """

    def run(self, *, positions: float = 1, live: float = 1) -> None:
        """Runs or queues the step. Either way, later work on the device sees its results."""

    def is_short(self, positions: float = 1) -> bool:
        """Whether `start` would return before the work is done."""

    def start(self, positions: float = 1, live: float = 1) -> Any:
        """Starts the step, and returns a fence for `wait`."""

    def wait(self, fence: Any) -> None: ...


class Device(Protocol):
    """One model's share of a device. Closing it frees all that the model holds there."""

    @property
    def lowering(self) -> Lowering[Any]: ...

    def using(self) -> AbstractContextManager[None]:
        """Keeps other threads from closing the device. Raises a DeviceError if it is closed."""

    def host_buffer(self, size: int) -> tuple[Range, Callable[[], np.ndarray]]:
        """Memory that kernels write and the host reads often, and a function for its bytes."""

    def send(self, at: Range, array: np.ndarray) -> None:
        """Writes the array after the work that is queued, without waiting for that work."""

    def reserve(self, waves: Sequence[Wave]) -> None:
        """Makes the arena large enough for these waves."""

    def record(self, key: StepKey, plan: Plan) -> Program:
        """Records the planned waves. If a kernel fails to build, it may plan again without it."""

    def close(self) -> None: ...
