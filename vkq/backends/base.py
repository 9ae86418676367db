"""What the engine asks of a backend."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np

from vkq.graph.graph import Graph
from vkq.graph.state import PAGE as PAGE
from vkq.graph.state import CacheShape as CacheShape
from vkq.graph.state import StateSlots as StateSlots
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection

PENALTY_WINDOW = 64  # the repeat penalty looks at this many of the latest tokens
NOT_FINITE = -1  # yielded in place of a token when a row's logits hold NaN or infinity

DispatchOrder = Literal["overlap", "serial"]


@dataclass(frozen=True)
class Step:
    """Rows that go through the model together. Each has its own sequence and position.

    A row comes after any other of the step that it attends to. In a model with recurrent state, a
    sequence's rows are one run of consecutive positions.
    """

    tokens: np.ndarray  # int32 [rows]
    sequences: np.ndarray  # int32 [rows]
    positions: np.ndarray  # int32 [rows]
    page_table: np.ndarray  # int32 [sequences, pages_per_sequence]
    states: Mapping[int, StateSlots] | None = None  # by sequence

    def runs(self) -> dict[int, range]:
        """Each sequence's rows, for a model with recurrent state."""
        breaks = (np.diff(self.sequences) != 0) | (np.diff(self.positions) != 1)
        edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(self.tokens)]
        runs = {int(self.sequences[start]): range(start, stop) for start, stop in pairwise(edges)}
        if len(runs) < len(edges) - 1:
            raise ValueError("with recurrent state, each sequence's rows must be one run")
        return runs

    def state_slots(self, sequence: int) -> StateSlots:
        """Without `states`, each sequence updates the slot of its own number in place."""
        return self.states[sequence] if self.states else StateSlots(sequence, sequence, sequence)

    def following(self, rows: Sequence[int], tokens: np.ndarray) -> "Step":
        """The step that feeds a token after each of these rows."""
        picked = list(rows)
        states = self.states and {n: slots.following() for n, slots in self.states.items()}
        return Step(
            tokens, self.sequences[picked], self.positions[picked] + 1, self.page_table, states
        )


@dataclass(frozen=True)
class Sampling:
    """The sampler's settings.

    They apply in llama.cpp's order: penalty, top-k, top-p, min-p, then temperature.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    seed: int = 0  # 32 bits


class Runner(Protocol):
    """A graph that is loaded on a device, with its KV cache."""

    max_rows: int  # in one step
    max_sampled: int  # rows in one call of `generate`
    setup_seconds: float  # spent so far on compiling and recording, which a speed leaves out

    def forward(self, step: Step) -> None:
        """Run the body on the step's rows, and store their keys and values."""

    def logits(self, rows: Sequence[int]) -> np.ndarray:
        """The logits of these rows of the last `forward`, as float32 [len(rows), vocabulary]."""

    def generate(
        self, rows: Sequence[int], sampling: Sequence[Sampling], count: int
    ) -> Generator[list[int], None, None]:
        """Yield `count` times a token for each of these rows of the last `forward`.

        Each token but the last is fed back at the next position, so the page table of that step
        must already cover those positions. Unless `count` is 1, the rows belong to different
        sequences. The runner may work ahead of the caller, as far as feeding the token that it
        last yielded. It takes no other call until the generator is closed.
        """

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    device: str  # for people to read

    def load(self, graph: Graph, cache: CacheShape, order: DispatchOrder = "overlap") -> Runner: ...

    def project(self, x: np.ndarray, projection: Projection) -> np.ndarray:
        """The projection of float32 [M, K], as float32 [M, N]."""

    def multiply(self, x: np.ndarray, grid: Mode, matrix: PackedMatrix) -> np.ndarray:
        """Multiplies int8 [M, K], all on `grid`, by the matrix.

        The result is exact int32, or float32 if the matrix has scales.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class DeviceInfo:
    """One line of `vkq devices`. A backend's `devices()` lists them."""

    backend: str
    index: int
    name: str
    is_gpu: bool
    tiers: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # why a tier, or the device, is unavailable
    usable: bool = True
