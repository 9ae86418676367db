"""A model's share of a CUDA device, as the runner sees it. Each step is a CUDA graph."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.lowering import CudaLowering
from vkq.backends.cuda.matmul import Chooser
from vkq.backends.cuda.memory import Heap, pointer_to, range_at
from vkq.backends.cuda.problem import MAX_EARLY_TOKENS
from vkq.backends.cuda.tasks import Program
from vkq.dispatch.device import STEPS_IN_FLIGHT, Plan
from vkq.dispatch.steps import StepKey
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError
from vkq.graph.state import CacheShape


@dataclass(frozen=True)
class RecordedStep:
    gpu: Gpu
    graph: Any
    events: Iterator[Any]

    def run(self, *, positions: float = 1, live: float = 1) -> None:
        self.gpu.replay(self.graph)

    def is_short(self, positions: float = 1) -> bool:
        return True

    def start(self, positions: float = 1, live: float = 1) -> Any:
        self.run()
        self.gpu.mark(event := next(self.events))
        return event

    def wait(self, fence: Any) -> None:
        self.gpu.wait_for(fence)


class CudaDevice:
    def __init__(
        self, heap: Heap, lock: "threading.RLock", shape: CacheShape, choose: Chooser
    ) -> None:
        self._heap, self._gpu, self._lock = heap, heap.device, lock
        self.closed = False
        self.lowering = CudaLowering(heap, shape, choose)
        # One more, as a step under a mask has two recordings.
        events = [heap.keep(self._gpu.event()) for _ in range(STEPS_IN_FLIGHT + 1)]
        self._events = itertools.cycle(events)
        self._arena: Range | None = None

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._lock:
            if self.closed:
                raise DeviceError("this model is closed")
            yield

    def host_buffer(self, size: int) -> tuple[Range, Callable[[], np.ndarray]]:
        at, mapped = self._gpu.allocate_on_host(size)
        return range_at(self._heap.keep(at), size), lambda: mapped

    def send(self, at: Range, array: np.ndarray) -> None:
        self._heap.write([(at, array)])

    def reserve(self, waves: Sequence[Wave]) -> None:
        self._arena_for(Program(waves))

    def record(self, key: StepKey, plan: Plan) -> RecordedStep:
        program = Program(plan(self.lowering))
        early = not key.serial and key.rows <= MAX_EARLY_TOKENS
        works = program.works(pointer_to(self._arena_for(program)), early)
        graph = self._heap.keep(self._gpu.record(works, program.edges))
        return RecordedStep(self._gpu, graph, self._events)

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self.closed = True
                self._heap.close()

    def _arena_for(self, program: Program) -> Range:
        if self._arena is None or self._arena.size < program.scratch_bytes:
            self._arena = self._heap.allocate(program.scratch_bytes)
        return self._arena
