"""Waves as Kompute sequences. It has no barrier, so each wave is submitted and waited for."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkq.backends.kompute.tensors import Tensors, kp, reported
from vkq.backends.spirv import reflection
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.limits import require_within, specialization
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tasks import push_bytes, slots_of, words
from vkq.dispatch.arena import scratch_use
from vkq.dispatch.tasks import Buffer, Task
from vkq.dispatch.waves import Wave


class Program:
    def __init__(self, tensors: Tensors, device: Capabilities, waves: Sequence[Wave]) -> None:
        self._tensors, self._device = tensors, device
        self._scratch = _place_scratch(waves, tensors)
        self._sequences = []
        for wave in waves:
            with reported("build a kernel"):
                sequence = tensors.own(tensors.manager.sequence())
                for task in wave:
                    sequence.record(kp.OpAlgoDispatch(tensors.own(self._algorithm(task))))
            self._sequences.append(sequence)

    def run(self, *, positions: float = 1, live: float = 1) -> None:
        self._tensors.flush()
        with reported("run a kernel"):
            for sequence in self._sequences:
                sequence.eval()

    def is_short(self, positions: float = 1) -> bool:
        return False

    def start(self, positions: float = 1, live: float = 1) -> None:
        self.run()

    def wait(self, fence: None) -> None:
        """Returns at once, as `start` has done the work."""

    def _algorithm(self, task: Task) -> Any:
        code, chosen = pipeline(task.kernel).code, specialization(task, self._device)
        require_within(task, chosen, self._device)
        assert not any(at.offset for at in slots_of(task)), "Kompute binds whole tensors"
        # It numbers constants by their place in a list, so each needs a value.
        values = reflection.constant_defaults(code) | dict(chosen)
        constants = words(values.get(number, 0) for number in range(max(values) + 1))
        return self._tensors.manager.algorithm(
            [self._scratch.get(at.buffer, at.buffer).place for at in slots_of(task)],
            code,
            task.grid,
            np.frombuffer(constants, np.uint32),
            np.frombuffer(push_bytes(task) or bytes(4), np.uint32),
        )


def _place_scratch(waves: Sequence[Wave], tensors: Tensors) -> dict[Buffer, Buffer]:
    """A tensor for each scratch buffer. One of the same size takes it over in a later wave."""
    used, last_wave = scratch_use(waves)
    placed: dict[Buffer, Buffer] = {}
    free: dict[int, list[Buffer]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in placed:
                spare = free[buffer.size]
                placed[buffer] = spare.pop() if spare else tensors.allocate(buffer.size).buffer
        for buffer in buffers:
            if last_wave[buffer] == index:
                free[buffer.size].append(placed[buffer])
    return placed
