"""Runs a model's steps. Each kind of step is recorded the first time that it is needed."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vkq.backends.base import DispatchOrder, Sampling, Step
from vkq.backends.spirv.lowering import RING, DeviceModel
from vkq.backends.spirv.matmul import Chooser
from vkq.backends.spirv.steps import Kind, StepShape, step_shape, step_waves
from vkq.backends.vulkan.fallback import model_on
from vkq.backends.vulkan.program import Program
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.overlap import stored_overlap
from vkq.dispatch.rows import is_one_run, row_states, sampler_settings, with_count
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError, InputError
from vkq.graph.ops import Graph
from vkq.graph.state import CacheShape

_STEPS_IN_FLIGHT = 2  # so the device has its next step while the host reads this one's token


class VulkanRunner:
    def __init__(
        self,
        space: Workspace,
        graph: Graph,
        cache: CacheShape,
        order: DispatchOrder,
        choose: Chooser,
    ) -> None:
        self.space = space
        self._lock = space.device.lock  # so that no thread closes the device under a step
        stored = stored_overlap(space.device.physical.identity, space.device.capabilities)
        self.arrangement = replace(stored, serial=order == "serial")
        self.model = DeviceModel(graph, cache, space.heap, space.device.capabilities, choose)
        self.max_rows, self.max_sampled = self.model.max_rows, self.model.head_rows
        self.setup_seconds = 0.0
        self._ring, ring = space.heap.mapped(4 * RING * self.model.head_rows)
        self._tokens = ring.view(np.int32).reshape(-1, RING)
        self._programs: dict[StepShape, Program] = {}
        self._rows = np.empty((0, 4), np.uint32)  # of the last forward, as the device has them
        # Room for the longest step, so that shorter ones before it leave no arenas of their own.
        longest = self.waves("body", min(self.max_rows, cache.context), cache.context, True)
        space.heap.arena(plan_scratch(longest, space.device.capabilities.alignment)[1])

    def forward(self, step: Step) -> None:
        self._rows, table = row_states(step), step.page_table.astype(np.uint32)
        with self._lock:
            self.space.require_open()
            self.space.transfers.write([self._state(self._rows), (self.model.pages, table)])
            program, live = self._program(
                "body", len(self._rows), int(step.positions.max()) + 1, is_one_run(self._rows)
            )
            program.run(positions=float(step.positions.mean()) + 1, live=live)

    def logits(self, rows: Sequence[int]) -> np.ndarray:
        model = self.model
        out = np.empty((len(rows), model.graph.vocabulary), np.float32)
        for start in range(0, len(rows), model.head_rows):
            chunk = rows[start : start + model.head_rows]
            with self._lock:
                self._pick(chunk)
                program, live = self._program("head", len(chunk))
                program.run(live=live)
                data = self.space.transfers.read(
                    model.logits.part(0, len(chunk) * model.logit_bytes)
                )
            padded = data.view(np.float32).reshape(len(chunk), -1)
            out[start : start + len(chunk)] = padded[:, : out.shape[1]]
        return out

    def generate(
        self, rows: Sequence[int], sampling: Sequence[Sampling], count: int
    ) -> Generator[list[int], None, None]:
        if len(rows) > self.model.head_rows:
            raise InputError(f"at most {self.model.head_rows} sequences can be sampled at once")
        self._pick(rows, (self.model.settings, sampler_settings(sampling)))
        positions = self._rows[list(rows), 2].tolist()
        furthest, mean = max(positions), sum(positions) / len(positions)
        started: deque[tuple[Program, Any]] = deque()
        queued = 0
        for index in range(count):
            with self._lock:
                self.space.require_open()
                while queued < min(index + _STEPS_IN_FLIGHT, count):
                    kind: Kind = "decode" if queued else "sample"
                    program, live = self._program(kind, len(rows), furthest + queued + 1)
                    if started and not program.is_short(mean + queued + 1):
                        break  # starting it would hold up the token before
                    started.append((program, program.start(mean + queued + 1, live)))
                    queued += 1
                program, fence = started.popleft()
                program.wait(fence)
                tokens = [
                    self._tokens.item(row, (at + index) % RING) for row, at in enumerate(positions)
                ]
            try:
                yield tokens
            except GeneratorExit:  # after an error or Ctrl-C, nothing waits for the step ahead
                with self._lock, suppress(DeviceError):  # the next call reports it
                    while started and not self.space.closed:
                        program, fence = started.popleft()
                        program.wait(fence)
                raise

    def close(self) -> None:
        with self._lock:
            self._tokens = np.empty((0, RING), np.int32)
            self.space.close()

    def waves(self, kind: Kind, rows: int, positions: int = 0, run: bool = False) -> list[Wave]:
        shape = step_shape(self.model, self.arrangement, kind, rows, positions, run)
        return step_waves(self.model, shape, self._ring)

    def restore_rows(self, rows: Sequence[int]) -> None:
        """Puts back these rows of the last forward, so that a profile can repeat a step."""
        self.space.transfers.write([self._state(self._rows[list(rows)])])

    def _program(
        self, kind: Kind, rows: int, positions: int = 0, run: bool = False
    ) -> tuple[Program, float]:
        """The step's recording, and the share of its rows that are live."""
        shape = step_shape(self.model, self.arrangement, kind, rows, positions, run)
        if shape not in self._programs:
            start = time.perf_counter()
            self._programs[shape] = self.space.record_best(
                lambda caps: step_waves(model_on(self.model, caps), shape, self._ring)
            )
            self.setup_seconds += time.perf_counter() - start
        return self._programs[shape], rows / shape.rows

    def _state(self, rows: np.ndarray) -> tuple[Range, np.ndarray]:
        return self.model.step, with_count(rows)

    def _pick(self, rows: Sequence[int], *writes: tuple[Range, np.ndarray]) -> None:
        """Makes these rows of the last forward the step's rows, for the head."""
        model, size = self.model, self.model.hidden_bytes
        copies = [
            (model.hidden.part(row * size, size), model.picked.part(index * size, size))
            for index, row in enumerate(rows)
        ]
        with self._lock:
            self.space.require_open()
            self.space.transfers.write([self._state(self._rows[list(rows)]), *writes], copies)
