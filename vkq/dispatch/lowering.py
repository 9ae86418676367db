"""The part of a backend that knows kernels: it turns each op into tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from vkq.dispatch.constants import LOG2_E
from vkq.dispatch.frame import Frame
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.repack import Repacker
from vkq.dispatch.rows import RUN_BYTES
from vkq.dispatch.staging import ExpertStaging
from vkq.dispatch.steps import Kind, RowLimits, StepKey, StepRows
from vkq.dispatch.tasks import Memory, Range, Task
from vkq.dispatch.waves import Wave
from vkq.graph.fused import FusedHadamard, RopeAndStore, factor_of
from vkq.graph.graph import Graph
from vkq.graph.ops import Attention, Hadamard, Norm, Op, Rotary, Route, Value
from vkq.graph.state import PAGE, CacheShape, KVCache
from vkq.graph.table import OpTable

F = TypeVar("F", bound=Frame)
Lowered = Callable[[F], list[Task]]  # an op whose weights are on the device


@dataclass(frozen=True)
class SamplerBuffers:
    step: Range  # the sampler writes each row's next token and position back into it
    settings: Range
    logits: Range
    ring: Range  # takes the sampled tokens for the host


class Stage(IntEnum):
    """What the `draft_cycle` kernel does between the parts of a cycle of speculation."""

    GATHER = 0  # makes a step of the last token and the drafts
    ACCEPT = 1  # finds how many drafts were right, and cuts the step to those rows
    ADVANCE = 2  # moves the plan of recurrent state on to the next cycle


class CycleBuffers(NamedTuple):
    step: Range
    cycle: Range  # the drafter's step of one row, and what ends an answer
    drawn: Range  # the sampler's ring
    results: Range  # for the host


class Lowering(ABC, Generic[F]):
    """One model's weights and caches on a device, and the choice of kernels for them."""

    frame_type: type[F]
    # For each type of op, a method that uploads what the op needs, and returns its `Lowered`.
    loaders: ClassVar[OpTable[Callable[[Any, Any], Any]]]

    def __init__(self, memory: Memory, shape: CacheShape) -> None:
        self.memory, self.shape = memory, shape
        self.pages = memory.zeros(4 * shape.sequences * shape.pages_per_sequence)
        self.history = memory.zeros(4 * shape.pages * PAGE)  # each slot's token, for penalties
        self.repacker: Repacker | None = None
        self.expert_staging = ExpertStaging(memory)
        self._uploaded: dict[Hashable, Range] = {}

    @cached_property
    def runs(self) -> Range:
        """The table that tells recurrent ops their slots."""
        return self.memory.zeros(RUN_BYTES * self.shape.sequences)

    @contextmanager
    def repacking(self, repacker: Repacker) -> Iterator[None]:
        """Ops that load meanwhile have the device repack their weights. Closes the repacker."""
        self.repacker = repacker
        try:
            yield
        finally:
            self.repacker = None
            repacker.close()

    def supports(self, op: Op) -> bool:
        return type(op) in self.loaders

    def load(self, op: Op) -> Lowered[F]:
        lowered: Lowered[F] = self.loaders[type(op)](self, op)
        return lowered

    @abstractmethod
    def begin(self, graph: Graph) -> RowLimits:
        """Sees the whole fused graph, before its ops are loaded."""

    @abstractmethod
    def step_key(self, kind: Kind, rows: StepRows, overlap: OverlapConfig) -> StepKey: ...

    @abstractmethod
    def frame(self, tokens: int, step: Range, places: Mapping[Value, Range]) -> F:
        """A frame for the head. `step` holds the number of live rows, and each one's state."""

    @abstractmethod
    def body_frame(
        self, key: StepKey, first: int, step: Range, places: Mapping[Value, Range]
    ) -> tuple[F, list[Task]]:
        """A frame for the microbatch that starts at row `first`, and the tasks that set it up."""

    @abstractmethod
    def sample_tasks(self, tokens: int, logits: Value, buffers: SamplerBuffers) -> list[Task]: ...

    @abstractmethod
    def adjust_task(
        self, tokens: int, logits: Value, buffers: SamplerBuffers, adjustments: Range
    ) -> Task: ...

    @abstractmethod
    def score_tasks(
        self, tokens: int, logits: Value, step: Range, source: Range, records: Range
    ) -> tuple[Task, Task]:
        """The task that goes before any sampling, and the one that goes after it."""

    @abstractmethod
    def cycle_task(self, stage: Stage, rows: int, buffers: CycleBuffers) -> Task: ...

    @abstractmethod
    def ring_arrays(self) -> list[Range]:
        """The arrays of the caches that are rings. Each has an equal part for each sequence."""

    def fuse_tasks(self, tasks: list[Task], frame: F) -> list[Task]:
        """A last look at a microbatch's tasks, for kernels that suit only some steps."""
        return tasks

    def with_prefetch(self, waves: Sequence[Wave], budget: int) -> list[Wave]:
        return list(waves)

    # Small tables that both families of kernels read. Each is uploaded once.

    def page_table(self, cache: KVCache) -> Range:
        if not (ring := self.shape.ring_pages(cache)):
            return self.pages
        return self._once(("ring", ring), lambda: [self.shape.ring_table(ring)], np.int32)

    def rope_table(self, rotary: Rotary) -> Range:
        # One more than the context, as sampling moves a row past the last position.
        positions = np.arange(self.shape.context + 1)
        # In parts, as its float64 temporaries take five times the table's size.
        parts = np.array_split(positions, len(positions) // 1024 + 1)
        return self._once(rotary, lambda: list(map(rotary.table, parts)))

    def head_tables(self, epilogue: RopeAndStore) -> tuple[Range, Range | None]:
        """The epilogue's RoPE table, and the gains of its norms of heads."""
        pairs, norms = epilogue.cache.head_size // 2, epilogue.norms
        # The kernels always rotate, so a layer without RoPE gets angles of zero.
        rotary = epilogue.rotary or _no_rotation(pairs)
        table, gains = self.rope_table(rotary), [norm.gain for norm in norms or ()]
        return table, self._once(norms, lambda: gains) if gains else None

    def norm_table(self, norm: Norm) -> Range:
        """The gain, and then any bias or any factor of the result."""
        last = norm.bias if factor_of(norm) == 1 else np.array([factor_of(norm)])
        return self._once(norm, lambda: [a for a in (norm.gain, last) if a is not None])

    def sink_table(self, op: Attention) -> Range | None:
        sinks = [] if op.sinks is None else [LOG2_E * op.sinks]
        return self._once(op, lambda: sinks) if sinks else None

    def hadamard_table(self, op: Hadamard) -> Range:
        """The signs, times any norm's gain; and then any order, as floats."""
        norm = op.norm if isinstance(op, FusedHadamard) else None
        factors = op.signs * (norm.gain if norm else 1) * op.block**-0.5
        return self._once(op, lambda: [a for a in (factors, op.order) if a is not None])

    def route_table(self, op: Route) -> Range:
        return self._once(op, lambda: [op.bias, op.scales])

    def position_table(self, table: np.ndarray) -> Range:
        return self._once(id(table), lambda: [table[: self.shape.context]])

    def _once(
        self, key: Hashable, arrays: Callable[[], list[np.ndarray]], dtype: type = np.float32
    ) -> Range:
        if key not in self._uploaded:
            self._uploaded[key] = self.memory.upload([np.asarray(a, dtype) for a in arrays()])
        return self._uploaded[key]


@cache
def _no_rotation(pairs: int) -> Rotary:
    return Rotary(np.zeros(pairs))
