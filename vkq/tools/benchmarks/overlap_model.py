"""The schedules of a model's prefill and decode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vkq.backends.base import StateSlots, Step
from vkq.backends.spirv.overlap import default_overlap
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.dispatch.overlap import ONE_AFTER_ANOTHER, OverlapConfig
from vkq.dispatch.rows import ROW_BYTES
from vkq.dispatch.steps import Kind
from vkq.dispatch.waves import Wave, interleave, schedule
from vkq.graph.graph import Graph
from vkq.graph.state import PAGE, CacheShape
from vkq.tools.benchmarks.comparison import SERIAL, Comparison, Result
from vkq.tools.speed import SAMPLING
from vkq.weights.packed import ceil_div

SEQUENCES = 16
# The minimum waves between two microbatches. A layer is five in decode, and nine in prefill.
_STAGGERS = (0, 3, 4, 5, 9)
_PREFETCH_MIB = (2, 8, 24)
# A timed step leaves the recurrent state that it reads as it was, so that it can run again.
_REPEATABLE = {n: StateSlots(n, SEQUENCES + n, SEQUENCES + n) for n in range(SEQUENCES)}


@dataclass(frozen=True)
class Case:
    """A comparison that decides the field `setting` of `OverlapConfig`, among `values`."""

    comparison: Comparison
    setting: str
    values: Mapping[str, int]
    default: int = 0

    def best_value(self, results: Sequence[Result]) -> int:
        """The value to keep: the default, unless another beats it by more than the noise."""
        by_value = {self.values[r.arrangement]: r for r in results if r.arrangement != SERIAL}
        default = self.default
        best = max(by_value, key=lambda value: by_value[value].overlap)
        noise = max(by_value[best].spread, by_value[default].spread, 0.01)
        return best if by_value[best].overlap - by_value[default].overlap > noise else default


class ModelBench:
    """A loaded model to time. Sequence 0 holds `context` positions, and each other one a page."""

    def __init__(self, backend: VulkanBackend, graph: Graph, context: int) -> None:
        first = ceil_div(context, PAGE)
        self._table = np.zeros((SEQUENCES, first), np.int32)
        self._table[0], self._table[1:, 0] = range(first), range(first, first + SEQUENCES - 1)
        shape = CacheShape(SEQUENCES, context, first + SEQUENCES - 1, extra_states=SEQUENCES)
        self.runner = backend.load(graph, shape)
        self._rng = np.random.default_rng(0)

    def prefill(self, tokens: int, chunk: int) -> Case:
        tried = {"no wavefront": ONE_AFTER_ANOTHER}
        if tokens > chunk:
            tried |= {f"wavefront, stagger {n}": n for n in _STAGGERS}
        rows = [0] * tokens, range(tokens)
        return self._case("body", *rows, OverlapConfig(chunk=chunk), "prefill_stagger", tried)

    def decode(self, position: int) -> Case:
        tried = {"no prefetch": 0} | {f"prefetch of {n} MiB": n << 20 for n in _PREFETCH_MIB}
        self._fill(1, position)
        return self._case("decode", [0], [position], OverlapConfig(), "prefetch_bytes", tried)

    def sequences(self, position: int) -> Case:
        tried = {"no shared waves": ONE_AFTER_ANOTHER}
        tried |= {f"shared waves, stagger {n}": n for n in _STAGGERS}
        self._fill(SEQUENCES, position)
        rows = range(SEQUENCES), [position] * SEQUENCES
        return self._case("decode", *rows, OverlapConfig(), "decode_stagger", tried)

    def beside(self, other: "ModelBench", position: int) -> Comparison:
        """One token of each of two models, which share nothing but the device."""
        alone = [bench.decode(position).comparison for bench in (self, other)]
        microbatches = [[task for (task,) in one.schedules[SERIAL]] for one in alone]
        schedules = {SERIAL: schedule([*microbatches[0], *microbatches[1]], serial=True)}
        schedules |= {
            f"shared waves, stagger {n}": interleave(microbatches, n) for n in (0, 1, 2, 3)
        }

        def reset() -> None:
            for one in alone:
                one.reset()

        def outputs(run: Callable[[], None]) -> np.ndarray:
            def run_from_the_start() -> None:
                reset()
                run()

            return np.concatenate([one.outputs(run_from_the_start) for one in alone])

        return Comparison(self.runner.device.space, schedules, outputs, reset)

    def _case(
        self,
        kind: Kind,
        sequences: Sequence[int],
        positions: Sequence[int],
        base: OverlapConfig,
        setting: str,
        values: Mapping[str, int],
    ) -> Case:
        runner, rows = self.runner, len(positions)
        model, transfers = runner.model, runner.device.space.transfers

        def waves(config: OverlapConfig) -> list[Wave]:
            runner.overlap = config
            return runner.waves(kind, rows, max(positions) + 1, kind == "body")

        schedules = {SERIAL: waves(replace(base, serial=True))}
        for name, value in values.items():
            change: dict[str, Any] = {setting: value}
            schedules[name] = waves(replace(base, **change))
        self._forward(sequences, positions, _REPEATABLE)
        state = transfers.read(model.step)
        if kind == "decode":  # puts the sampler's settings on the device
            list(runner.generate(range(rows), [SAMPLING] * rows, 1))

        def reset() -> None:
            transfers.write([(model.step, state)])

        def outputs(run: Callable[[], None]) -> np.ndarray:
            self._forward(
                sequences, positions, _REPEATABLE
            )  # other tokens, so that a stale read shows
            reset()
            run()
            parts = [transfers.read(model.hidden.part(0, rows * model.hidden_bytes))]
            if kind == "decode":
                parts.append(transfers.read(model.logits.part(0, rows * model.logit_bytes)))
                sampled = transfers.read(model.step)[: ROW_BYTES * (1 + rows)]
                parts.append(sampled)
            return np.concatenate(parts).view(np.float32)

        default = getattr(default_overlap(runner.device.lowering.caps), setting)
        return Case(
            Comparison(runner.device.space, schedules, outputs, reset), setting, values, default
        )

    def _fill(self, sequences: int, length: int) -> None:
        self.runner.overlap = OverlapConfig()
        for sequence in range(sequences):
            for start in range(0, length, self.runner.max_rows):
                positions = range(start, min(start + self.runner.max_rows, length))
                self._forward([sequence] * len(positions), positions)

    def _forward(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        states: Mapping[int, StateSlots] | None = None,
    ) -> None:
        tokens = self._rng.integers(0, self.runner.model.graph.vocabulary, len(positions))
        columns = np.array([tokens, sequences, positions], np.int32)
        self.runner.forward(Step(columns[0], columns[1], columns[2], self._table, states))
