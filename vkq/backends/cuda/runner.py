"""Runs a model's steps. Each kind of step becomes a CUDA graph the first time that it is needed."""

import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from vkq.backends.base import PAGE, CacheShape, DispatchOrder, Sampling, Step
from vkq.backends.cuda.cache import SHORT_CONTEXT, Reach
from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.lowering import CudaModel
from vkq.backends.cuda.matmul import Chooser
from vkq.backends.cuda.memory import Heap, pointer_to, range_at
from vkq.backends.cuda.problem import DECODE_TOKENS
from vkq.backends.cuda.tasks import Program
from vkq.backends.spirv.lowering import MAX_HEAD_ROWS, MAX_ROWS, RING
from vkq.backends.spirv.steps import Kind
from vkq.dispatch.rows import row_states, sampler_settings, with_count
from vkq.dispatch.waves import schedule
from vkq.errors import DeviceError, InputError
from vkq.graph.ops import Graph

# Steps are recorded for these numbers of rows. Tiles past the live rows return at once.
_ROW_BUCKETS = (1, 2, 4, 8, 32, 64, 128, 256, 512, MAX_ROWS)
_STEPS_IN_FLIGHT = 2  # so the GPU has its next step while the host reads this one's token


class CudaRunner:
    max_rows, max_sampled = MAX_ROWS, MAX_HEAD_ROWS

    def __init__(
        self,
        device: Gpu,
        lock: "threading.RLock",
        graph: Graph,
        cache: CacheShape,
        order: DispatchOrder,
        choose: Chooser,
    ) -> None:
        self.setup_seconds, self.closed = 0.0, False
        self._device, self._lock, self._heap = device, lock, Heap(device)
        self._serial = order == "serial"
        self._graphs: dict[tuple[Kind, int, Reach], Any] = {}
        self._rows = np.empty((0, 4), np.uint32)  # of the last forward, as the GPU has them
        try:
            self.model = CudaModel(graph, cache, self._heap, choose)
            ring, tokens = device.allocate_on_host(4 * RING * MAX_HEAD_ROWS)
            self._ring = range_at(self._heap.keep(ring), tokens.size)
            self._tokens = tokens.view(np.int32).reshape(-1, RING)
            self._events = [self._heap.keep(device.event()) for _ in range(_STEPS_IN_FLIGHT)]
            # Room for the longest step, so that shorter ones before it leave no arenas behind.
            rows = _bucket(min(cache.pages * PAGE, MAX_ROWS))
            self._arena = self._heap.allocate(self.program("body", rows, Reach(True)).scratch_bytes)
        except BaseException:
            self.close()
            raise

    def forward(self, step: Step) -> None:
        rows, table = row_states(step), step.page_table.astype(np.uint32)
        breaks = (np.diff(rows[:, 1:3], axis=0) != (0, 1)).any(1).sum()
        in_runs = len(rows) > DECODE_TOKENS and 8 * breaks < len(rows)
        apart = len(set(step.sequences.tolist())) == len(rows)
        reach = Reach(bool(in_runs), apart, int(step.positions.max()) >= SHORT_CONTEXT)
        with self._using():
            self._rows = rows
            self._heap.write([(self.model.step, with_count(rows)), (self.model.pages, table)])
            self._start("body", len(rows), reach)

    def logits(self, rows: Sequence[int]) -> np.ndarray:
        model, parts = self.model, []
        for start in range(0, len(rows), MAX_HEAD_ROWS):
            chunk = rows[start : start + MAX_HEAD_ROWS]
            with self._using():
                self._pick(chunk)
                self._start("head", len(chunk))
                parts.append(self._heap.read(model.logits.part(0, len(chunk) * model.logit_bytes)))
        data = np.concatenate([np.empty(0, np.uint8), *parts])
        return data.view(np.float32).reshape(-1, model.graph.vocabulary)

    def generate(
        self, rows: Sequence[int], sampling: Sequence[Sampling], count: int
    ) -> Generator[list[int], None, None]:
        if len(rows) > MAX_HEAD_ROWS:
            raise InputError(f"at most {MAX_HEAD_ROWS} sequences can be sampled at once")
        with self._using():
            self._pick(rows)
            self._heap.write([(self.model.settings, sampler_settings(sampling))])
        positions, queued = self._rows[list(rows), 2].tolist(), 0
        # A step that is left running does no harm, as all later work queues behind it.
        for index in range(count):
            with self._using():
                while queued < min(index + _STEPS_IN_FLIGHT, count):
                    if queued:
                        far = max(positions) + queued >= SHORT_CONTEXT
                        self._start("decode", len(rows), Reach(apart=True, far=far))
                    else:
                        self._start("sample", len(rows))
                    self._device.mark(self._events[queued % _STEPS_IN_FLIGHT])
                    queued += 1
                self._device.wait_for(self._events[index % _STEPS_IN_FLIGHT])
                slots = enumerate((at + index) % RING for at in positions)
                tokens = [self._tokens.item(row, slot) for row, slot in slots]
            yield tokens

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self.closed, self._tokens = True, np.empty((0, RING), np.int32)
                self._heap.close()

    def program(self, kind: Kind, rows: int, reach: Reach) -> Program:
        model = self.model
        tasks = model.body_tasks(rows, reach) if kind in ("body", "decode") else []
        if kind != "body":
            tasks += model.head_tasks(rows, model.hidden if kind == "decode" else model.picked)
        if kind in ("sample", "decode"):
            tasks += model.sample_tasks(rows, self._ring)
        return Program(schedule(tasks, self._serial))

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:  # so that no thread closes the device under a step
            if self.closed:
                raise DeviceError("this model is closed")
            yield

    def _start(self, kind: Kind, rows: int, reach: Reach = Reach()) -> None:  # noqa: B008
        key = kind, _bucket(rows), reach
        if key not in self._graphs:
            start, program = time.perf_counter(), self.program(*key)
            if program.scratch_bytes > self._arena.size:
                self._arena = self._heap.allocate(program.scratch_bytes)
            # An early start only gets in the way of kernels that are long.
            early = not self._serial and rows <= DECODE_TOKENS
            works = program.works(pointer_to(self._arena), early)
            self._graphs[key] = self._heap.keep(self._device.record(works, program.edges))
            self.setup_seconds += time.perf_counter() - start
        self._device.replay(self._graphs[key])

    def _pick(self, rows: Sequence[int]) -> None:
        """Makes these rows of the last forward the step's rows, for the head."""
        model, size = self.model, self.model.hidden_bytes
        self._heap.write([(model.step, with_count(self._rows[list(rows)]))])
        for index, row in enumerate(map(int, rows)):
            to, source = pointer_to(model.picked), pointer_to(model.hidden)
            self._device.copy(to + index * size, source + row * size, size)


def _bucket(rows: int) -> int:
    return next(size for size in _ROW_BUCKETS if size >= rows)
