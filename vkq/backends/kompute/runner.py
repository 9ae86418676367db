"""Runs a model's steps through Kompute, one at a time."""

import time
from collections.abc import Generator, Sequence

import numpy as np

from vkq.backends.base import CacheShape, DispatchOrder, Sampling, Step
from vkq.backends.kompute.program import Program
from vkq.backends.kompute.tensors import Tensors
from vkq.backends.spirv.attention import Reach
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.lowering import RING, DeviceModel, bucket
from vkq.backends.spirv.steps import Kind, StepShape, step_waves
from vkq.backends.spirv.tiles import default_config
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.rows import row_states, sampler_settings, with_count
from vkq.graph.ops import Graph


class KomputeRunner:
    def __init__(
        self,
        tensors: Tensors,
        device: Capabilities,
        graph: Graph,
        cache: CacheShape,
        order: DispatchOrder,
    ) -> None:
        self._tensors, self._overlap = tensors, OverlapConfig(serial=order == "serial")
        self._model = model = DeviceModel(graph, cache, tensors, device, default_config)
        # Kompute binds only whole tensors. So a merge is a wave, and a step is one microbatch.
        model.merges_on_reading = False
        self.max_rows, self.max_sampled = model.microbatch_rows, model.head_rows
        self.setup_seconds = 0.0
        self._ring = tensors.zeros(4 * RING * model.head_rows)
        self._programs: dict[StepShape, Program] = {}
        self._rows = np.empty((0, 4), np.uint32)  # of the last forward

    def forward(self, step: Step) -> None:
        self._rows, table = row_states(step), step.page_table.astype(np.uint32)
        self._tensors.write(
            [(self._model.step, with_count(self._rows)), (self._model.pages, table)]
        )
        self._run("body", len(self._rows), int(step.positions.max()) + 1)

    def logits(self, rows: Sequence[int]) -> np.ndarray:
        model, parts = self._model, []
        for start in range(0, len(rows), model.head_rows):
            chunk = rows[start : start + model.head_rows]
            self._pick(chunk)
            self._run("head", len(chunk))
            padded = self._tensors.read(model.logits).view(np.float32).reshape(model.head_rows, -1)
            parts.append(padded[: len(chunk), : model.graph.vocabulary])
        return np.concatenate(parts)

    def generate(
        self, rows: Sequence[int], sampling: Sequence[Sampling], count: int
    ) -> Generator[list[int], None, None]:
        self._pick(rows)
        self._tensors.write([(self._model.settings, sampler_settings(sampling))])
        positions = self._rows[list(rows), 2].tolist()
        for index in range(count):
            self._run("decode" if index else "sample", len(rows), max(positions) + index + 1)
            ring = self._tensors.read(self._ring).view(np.int32).reshape(-1, RING)
            yield [ring.item(row, (at + index) % RING) for row, at in enumerate(positions)]

    def close(self) -> None:
        self._programs.clear()
        self._tensors.close()

    def _run(self, kind: Kind, rows: int, positions: int = 0) -> None:
        size = bucket(rows)
        shape = StepShape(kind, size, size, Reach.of(size, positions), self._overlap)
        if shape not in self._programs:
            start, waves = time.perf_counter(), step_waves(self._model, shape, self._ring)
            self._programs[shape] = Program(self._tensors, self._model.device, waves)
            self.setup_seconds += time.perf_counter() - start
        self._programs[shape].run()

    def _pick(self, rows: Sequence[int]) -> None:
        """Makes these rows of the last forward the step's rows. Only the host can copy a part."""
        model = self._model
        hidden = self._tensors.read(model.hidden).reshape(-1, model.hidden_bytes)
        state = with_count(self._rows[list(rows)])
        self._tensors.write([(model.step, state), (model.picked, hidden[list(rows)])])
