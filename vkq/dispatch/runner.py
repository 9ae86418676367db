"""The one step loop of the GPU backends. Each kind of step is recorded when it is first needed."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import count as counting
from typing import Any, Generic, TypeVar

import numpy as np

from vkq.backends.base import Sampling, Step
from vkq.dispatch.adjustments import Adjust, packed
from vkq.dispatch.cycles import DeviceCycles
from vkq.dispatch.device import Device, Plan, Program
from vkq.dispatch.model import DeviceModel
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.rows import (
    RING,
    describe_rows,
    row_states,
    run_table,
    sampler_settings,
    with_count,
)
from vkq.dispatch.scores import RECORD, TakeScores, records_at
from vkq.dispatch.speculation import Cycles, Speculation
from vkq.dispatch.steps import SAMPLING_KINDS, WHOLE_KINDS, Kind, StepKey, StepRows
from vkq.dispatch.tasks import Range
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError, InputError
from vkq.graph.graph import Graph

D = TypeVar("D", bound=Device)


class DeviceRunner(Generic[D]):
    """The `Runner` protocol on any `Device`, which it closes."""

    def __init__(self, device: D, graph: Graph, overlap: OverlapConfig) -> None:
        self.device, self.overlap, self.setup_seconds = device, overlap, 0.0
        self._lowering, self._memory = device.lowering, device.lowering.memory
        self.model = DeviceModel(graph, self._lowering)
        self.max_rows, self.max_sampled = self.model.limits.step, self.model.limits.head
        self.has_drafter = graph.drafter is not None
        self._ring, self._read_ring = device.host_buffer(4 * RING * self.max_sampled)
        self._process = os.getpid()
        self._programs: dict[StepKey, Program] = {}
        self._rows = np.empty((0, 4), np.uint32)  # of the last forward, as the device has them
        # Room for the longest step, so that shorter ones before it leave no arenas of their own.
        longest = min(self.max_rows, self._lowering.shape.context)
        device.reserve(self.waves("body", longest, contiguous=True))

    def forward(self, step: Step) -> None:
        rows, table = row_states(step), step.page_table.astype(np.uint32)
        writes = [(self.model.step, with_count(rows)), (self._lowering.pages, table)]
        if self.model.is_recurrent:
            writes.append((self._lowering.runs, run_table(step, self._lowering.shape.sequences)))
        with self.device.using():
            self._rows = rows
            self._memory.write(writes)
            program, live = self._program("body", describe_rows(step))
            program.run(positions=float(step.positions.mean()) + 1, live=live)

    def logits(self, rows: Sequence[int]) -> np.ndarray:
        model = self.model
        out = np.empty((len(rows), model.graph.vocabulary), np.float32)
        for start in range(0, len(rows), self.max_sampled):
            chunk = rows[start : start + self.max_sampled]
            with self.device.using():
                self._pick(chunk)
                program, live = self._program("head", _one_each(len(chunk)))
                program.run(live=live)
                data = self._memory.read(model.logits.part(0, len(chunk) * model.logit_bytes))
            padded = data.view(np.float32).reshape(len(chunk), -1)
            out[start : start + len(chunk)] = padded[:, : out.shape[1]]
        return out

    def score(self, rows: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """For each of these rows of the last forward, the `RECORD` of a token that follows it."""
        out = np.empty(len(rows), RECORD)
        for start in range(0, len(rows), self.max_sampled):
            part = slice(start, start + self.max_sampled)
            states = self._rows[list(rows[part])]
            states[:, 0] = tokens[part]
            with self.device.using():
                self._pick(rows[part])
                self._memory.write([(self.model.step, with_count(states))])
                program, live = self._program("head", _one_each(len(states)), scored=True)
                program.wait(program.start(live=live))
                out[part] = records_at(self._records[1](), states[:, 2].tolist())
        return out

    def generate(
        self,
        rows: Sequence[int],
        sampling: Sequence[Sampling],
        count: int,
        adjust: Adjust | None = None,
        take_scores: TakeScores | None = None,
    ) -> Generator[list[int], None, None]:
        """`adjust` needs the last token, so it is called while the device computes the logits.

        `take_scores` is called before each step's tokens are yielded.
        """
        if len(rows) > self.max_sampled:
            raise InputError(f"at most {self.max_sampled} sequences can be sampled at once")
        with self.device.using():
            self._pick(rows, (self.model.settings, sampler_settings(sampling)))
        positions = self._rows[list(rows), 2].tolist()
        furthest, mean = max(positions), sum(positions) / len(positions)
        started: deque[tuple[Program, Any]] = deque()
        kinds: tuple[Kind, Kind] = ("head", "logits") if adjust else ("sample", "decode")

        def start(kind: Kind, index: int, ahead: bool = False) -> None:
            scored = bool(take_scores) and kind in SAMPLING_KINDS
            program, live = self._program(kind, _one_each(len(rows), furthest + index + 1), scored)
            if not ahead or program.is_short(mean + index + 1):  # else it would hold up a token
                started.append((program, program.start(mean + index + 1, live)))

        for index in range(count):
            with self.device.using():
                if not started:
                    start(kinds[index > 0], index)
                if adjust:
                    data = packed(adjust(), self.model.graph.vocabulary)
                    self.device.send(self.model.adjustments, data)
                    start("draw", index)
                due = len(started)
                if index + 1 < count:
                    start(kinds[1], index + 1, ahead=True)
                for _ in range(due):
                    program, fence = started.popleft()
                    program.wait(fence)
                ring = self._read_ring().view(np.int32)
                tokens = [
                    ring.item(RING * i + (at + index) % RING) for i, at in enumerate(positions)
                ]
                if take_scores:  # the sampler has moved each row on
                    take_scores(
                        records_at(self._records[1](), [at + index + 1 for at in positions])
                    )
            with self._waiting_if_closed(started):
                yield tokens

    def speculate(self, speculation: Speculation) -> Cycles:
        rows, position = speculation.rows, int(speculation.step.positions[0])
        with self.device.using():
            self._memory.write(self._cycles.writes(speculation))
        started: deque[tuple[Program, Any]] = deque()
        for number in counting() if speculation.drafts else [0]:
            with self.device.using():
                if not started:
                    program, live = self._cycle(speculation, position + rows)
                    started.append((program, program.start(position + rows, live)))
                if self._may_work_ahead(speculation, position):
                    program, live = self._cycle(speculation, position + 2 * rows)
                    if program.is_short(position + 2 * rows):
                        started.append((program, program.start(position + 2 * rows, live)))
                program, fence = started.popleft()
                program.wait(fence)
                tokens = self._cycles.tokens(number)
            position += len(tokens)
            with self._waiting_if_closed(started):
                yield tokens

    def copy_rings(self, source: int, target: int) -> None:
        """Gives one sequence what another holds in its sliding layers."""
        sequences = self._lowering.shape.sequences
        sizes = ((at, at.size // sequences) for at in self._lowering.ring_arrays())
        copies = [(at.part(source * n, n), at.part(target * n, n)) for at, n in sizes]
        with self.device.using():
            self._memory.write([], copies)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child. The device stays with the parent."""
        return self._process != os.getpid()

    def close(self) -> None:
        self.device.close()

    # For profiles and benchmarks, which time a step's waves themselves.

    def step_key(
        self, kind: Kind, rows: int, positions: int = 0, contiguous: bool = False
    ) -> StepKey:
        """The key for one run of one sequence, or else for one row each of several."""
        facts = StepRows(rows, positions, 1, 1) if contiguous else _one_each(rows, positions)
        return self._lowering.step_key(kind, facts, self.overlap)

    def waves(
        self, kind: Kind, rows: int, positions: int = 0, contiguous: bool = False
    ) -> list[Wave]:
        key = self.step_key(kind, rows, positions, contiguous)
        return self.model.waves(key, self._ring, self._lowering)

    def restore_rows(self, rows: Sequence[int]) -> None:
        """Puts back these rows of the last forward, as sampling moves them on."""
        self._memory.write([self._state(rows)])

    @cached_property
    def _records(self) -> tuple[Range, Callable[[], np.ndarray]]:
        return self.device.host_buffer(RECORD.itemsize * RING * self.max_sampled)

    @cached_property
    def _cycles(self) -> DeviceCycles:
        return DeviceCycles(self.model, self.device)

    def _program(self, kind: Kind, rows: StepRows, scored: bool = False) -> tuple[Program, float]:
        """The step's recording, and the share of its rows that are live."""
        key = self._lowering.step_key(WHOLE_KINDS.get(kind, kind), rows, self.overlap)
        if scored or kind != key.kind:
            key = key._replace(kind=kind, scored=scored)
        if key not in self._programs:
            records = self._records[0] if scored else None
            self._record(key, partial(self.model.waves, key, self._ring, records=records))
        return self._programs[key], rows.tokens / key.rows

    def _cycle(self, speculation: Speculation, positions: int) -> tuple[Program, float]:
        key = self.step_key("decode", speculation.rows, positions, contiguous=True)
        key = key._replace(verifies=True, drafts=speculation.drafts)
        if key not in self._programs:
            draft_key = self.step_key("decode", 1, positions)
            self._record(key, partial(self._cycles.waves, key, draft_key))
        return self._programs[key], speculation.rows / key.rows

    def _record(self, key: StepKey, plan: Plan) -> None:
        start = time.perf_counter()
        self._programs[key] = self.device.record(key, plan)
        self.setup_seconds += time.perf_counter() - start

    def _may_work_ahead(self, speculation: Speculation, position: int) -> bool:
        """Whether the next cycle is wanted and has the same kernels, however this one ends."""
        rows = speculation.rows
        least, most = position + rows + 1, position + 2 * rows
        if (
            not speculation.drafts
            or least >= speculation.end
            or most > self._lowering.shape.context
        ):
            return False
        return self.step_key("decode", rows, least, True) == self.step_key(
            "decode", rows, most, True
        )

    @contextmanager
    def _waiting_if_closed(self, started: Iterable[tuple[Program, Any]]) -> Iterator[None]:
        """Surrounds a `yield`. After an error or Ctrl-C, nothing waits for the step ahead."""
        try:
            yield
        except GeneratorExit:
            if not self.is_inherited:
                with suppress(DeviceError), self.device.using():  # the next call reports it
                    for program, fence in started:
                        program.wait(fence)
            raise

    def _state(self, rows: Sequence[int]) -> tuple[Range, np.ndarray]:
        return self.model.step, with_count(self._rows[list(rows)])

    def _pick(self, rows: Sequence[int], *writes: tuple[Range, np.ndarray]) -> None:
        """Makes these rows of the last forward the step's rows, for the head."""
        model, size = self.model, self.model.hidden_bytes
        copies = [
            (model.hidden.part(int(row) * size, size), model.picked.part(index * size, size))
            for index, row in enumerate(rows)
        ]
        self._memory.write([self._state(rows), *writes], copies)


def _one_each(sequences: int, positions: int = 0) -> StepRows:
    return StepRows(sequences, positions, sequences, sequences)
