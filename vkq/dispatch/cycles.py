"""A whole cycle of speculation as one recording, which leaves the device ready for the next.

A verifying step leaves recurrent state after its last row. If a draft was wrong, the recurrent
tasks run again on the rows that count. Their inputs are still in the arena, so no weight is read.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from vkq.backends.base import NOT_FINITE
from vkq.dispatch.device import STEPS_IN_FLIGHT, Device
from vkq.dispatch.lowering import CycleBuffers, Lowering, SamplerBuffers, Stage
from vkq.dispatch.model import DeviceModel
from vkq.dispatch.rows import RING, ROW_BYTES, row_states, run_table, sampler_settings, with_count
from vkq.dispatch.speculation import MAX_CYCLE_ROWS, Speculation
from vkq.dispatch.steps import StepKey
from vkq.dispatch.tasks import Range, Task, Writes, scratch
from vkq.dispatch.waves import Wave, schedule

# As the draft_cycle kernels have them. The host finds any further stop token, a cycle late.
_STOPS, _RESULT_WORDS = 8, 1 + MAX_CYCLE_ROWS


class DeviceCycles:
    """The buffers that one model's cycles share, and their waves."""

    def __init__(self, model: DeviceModel, device: Device) -> None:
        self._model, self._lowering = model, device.lowering
        memory = self._lowering.memory
        self._cycle = memory.zeros(2 * ROW_BYTES + 4 * _STOPS)
        self._no_hidden = memory.zeros(model.hidden_bytes)
        self._results, self._read = device.host_buffer(4 * _RESULT_WORDS * STEPS_IN_FLIGHT)

    def writes(self, speculation: Speculation) -> Writes:
        """What the first cycle needs from the host."""
        model, lowering, step = self._model, self._lowering, speculation.step
        rows, stops = row_states(step), [*speculation.stop_ids, *[NOT_FINITE] * _STOPS][:_STOPS]
        cycle = np.array([1, 0, speculation.end, 0, *rows[0], *stops]).astype(np.uint32)
        writes = [(self._cycle, cycle), (model.step, with_count(rows))]
        writes.append((lowering.pages, step.page_table.astype(np.uint32)))
        writes.append((model.settings, sampler_settings([speculation.sampling] * speculation.rows)))
        if model.is_recurrent:
            runs = run_table(step, lowering.shape.sequences)
            runs[step.sequences[0], 1] += speculation.drafts
            writes.append((lowering.runs, runs))
        return writes

    def tokens(self, number: int) -> list[int]:
        """The result of a cycle, counted from the last `writes`."""
        words = self._read().view(np.int32)[number % STEPS_IN_FLIGHT * _RESULT_WORDS :]
        tokens: list[int] = words[1 : 1 + words[0]].tolist()
        return tokens

    def waves(self, key: StepKey, draft_key: StepKey, lowering: Lowering[Any]) -> list[Wave]:
        """`key` is that of the verifying step, and `draft_key` that of a step of one row."""
        model, drawn = self._model, scratch(4 * RING * key.rows)
        buffers = CycleBuffers(model.step, self._cycle, drawn, self._results)

        def stage(stage: Stage) -> list[Wave]:
            return [[lowering.cycle_task(stage, key.drafts + 1, buffers)]]

        waves = self._drafting(key.drafts, draft_key, lowering)
        waves += stage(Stage.GATHER) if key.drafts else []
        waves += (verifying := model.waves(key, drawn, lowering)) + stage(Stage.ACCEPT)
        if model.is_recurrent:
            waves += schedule(_replay(verifying, model.step, lowering.runs), key.serial)
            waves += stage(Stage.ADVANCE) if key.drafts else []
        return waves

    def _drafting(self, drafts: int, key: StepKey, lowering: Lowering[Any]) -> list[Wave]:
        """The drafter's decode steps. Its sampler moves the cycle's row on, as the model's does."""
        model, drafter = self._model, self._model.graph.drafter
        if drafter is None:
            return []
        graph, stride = drafter.graph, lowering.frame_type.stride
        hidden, logits = (scratch(4 * stride(value)) for value in (graph.hidden, graph.logits))
        sampler = SamplerBuffers(self._cycle, model.settings, logits, scratch(4 * RING))
        waves: list[Wave] = []
        for index in range(drafts):
            # The first link gives the hidden state that it holds, whatever it takes in.
            link = drafter.from_draft if index else drafter.from_model
            places = {graph.hidden: hidden, graph.logits: logits}
            if link:
                places[link.input] = hidden if index else self._no_hidden
            frame, setup = lowering.body_frame(key, 0, self._cycle, places)
            blocks = (block for block in (link, graph.body, graph.head) if block)
            tasks = [task for block in blocks for task in model.tasks(block, frame)]
            tasks = lowering.fuse_tasks(setup + tasks, frame)
            waves += schedule(tasks + lowering.sample_tasks(1, graph.logits, sampler), key.serial)
        return waves


def _replay(verifying: list[Wave], step: Range, runs: Range) -> list[Task]:
    """The recurrent tasks, and those that count the live rows of their microbatches."""
    tasks = [task for wave in verifying for task in wave]
    counts = {task.arguments["step"] for task in tasks if runs in task.reads} - {step}
    return [replace(t) for t in tasks if runs in t.reads or counts.intersection(t.writes)]
