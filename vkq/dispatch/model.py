"""The one walk of a graph: from ops on a device to the waves of each kind of step.

A step of many rows may be cut into microbatches. Each runs the whole body on its own rows, and they
meet only in the KV cache. So a later one follows an earlier one a few waves behind: a wavefront.
"""

from functools import cached_property
from typing import Any

from vkq.dispatch.adjustments import packed_bytes
from vkq.dispatch.frame import Frame
from vkq.dispatch.lowering import Lowering, SamplerBuffers
from vkq.dispatch.overlap import ONE_AFTER_ANOTHER
from vkq.dispatch.progress import report_load
from vkq.dispatch.rows import ROW_BYTES, SETTINGS
from vkq.dispatch.steps import SAMPLING_KINDS, StepKey
from vkq.dispatch.tasks import Buffer, Range, Task
from vkq.dispatch.waves import Wave, interleave, schedule
from vkq.graph.graph import Block, Graph
from vkq.graph.passes.fuse import fuse
from vkq.graph.passes.simplify import simplify


class DeviceModel:
    """A fused graph whose weights are on a device, and the buffers that its steps share."""

    def __init__(self, graph: Graph, lowering: Lowering[Any]) -> None:
        self.graph = graph = fuse(simplify(graph, lowering.shape.context), lowering.supports)
        self.is_recurrent = bool(graph.states)
        self.limits = limits = lowering.begin(graph)
        # The embedding comes last, so that a tied one finds the head's weights there.
        blocks = [*graph.layers, graph.head, graph.embedding]
        if drafter := graph.drafter:
            blocks += [*drafter.links, drafter.graph.head, drafter.graph.body]
        ops, self._lowered = [op for block in blocks for op in block.ops], {}
        for op in ops:
            self._lowered[op] = lowering.load(op)
            report_load(len(self._lowered), len(ops))

        memory, stride = lowering.memory, lowering.frame_type.stride
        self.hidden_bytes, self.logit_bytes = 4 * stride(graph.hidden), 4 * stride(graph.logits)
        self.step = memory.zeros(ROW_BYTES * (1 + limits.step))
        self.settings = memory.zeros(SETTINGS.itemsize * limits.head)
        self.hidden = memory.zeros(self.hidden_bytes * limits.step)
        self.picked = memory.zeros(self.hidden_bytes * limits.head)  # rows copied from `hidden`
        self.logits = memory.zeros(self.logit_bytes * limits.head)
        self._memory, self._shape = memory, lowering.shape

    @cached_property
    def adjustments(self) -> Range:
        """Allocated at first use. Adjusted rows are never drafts, so each has its own sequence."""
        rows = min(self.limits.head, self._shape.sequences)
        return self._memory.zeros(packed_bytes(rows, self.graph.vocabulary, self._shape.context))

    def waves(
        self, key: StepKey, ring: Range, lowering: Lowering[Any], records: Range | None = None
    ) -> list[Wave]:
        """The step's waves. `lowering` is the model's, or a copy of that with fewer features.

        A scored step needs `records`.
        """
        microbatches, head = [], []
        if has_body := key.kind in ("body", "decode", "logits"):
            firsts = range(0, key.rows, key.microbatch_rows)
            microbatches = [self._body_tasks(key, first, lowering) for first in firsts]
        if key.kind not in ("body", "draw"):
            source = self.hidden if has_body else self.picked
            places = {self.graph.hidden: source, self.graph.logits: self.logits}
            head = self.tasks(self.graph.head, lowering.frame(key.rows, self.step, places))
        sampling, logits = [], self.graph.logits
        if key.kind in SAMPLING_KINDS:
            buffers = SamplerBuffers(self.step, self.settings, self.logits, ring)
            if key.kind == "draw":
                sampling = [lowering.adjust_task(key.rows, logits, buffers, self.adjustments)]
            sampling += lowering.sample_tasks(key.rows, logits, buffers)
        if records is not None:
            before, after = lowering.score_tasks(key.rows, logits, self.step, self.logits, records)
            sampling = [before, *sampling, after]
        head += sampling

        if key.serial:
            return [[task] for tasks in (*microbatches, head) for task in tasks]
        if key.stagger == ONE_AFTER_ANOTHER:
            waves = [wave for tasks in microbatches for wave in schedule(tasks)]
        else:
            waves = interleave(microbatches, key.stagger)
        return lowering.with_prefetch(waves + schedule(head), key.prefetch_bytes)

    def tasks(self, block: Block, frame: Frame) -> list[Task]:
        return [task for op in block.ops for task in self._lowered[op](frame)]

    def _body_tasks(self, key: StepKey, first: int, lowering: Lowering[Any]) -> list[Task]:
        """A drafter takes in every token that the model does, so it is always ready to draft."""
        size, rows, drafter = self.hidden_bytes, key.microbatch_rows, self.graph.drafter
        places = {self.graph.hidden: (hidden := self.hidden.part(first * size, rows * size))}
        if drafter and drafter.from_model:
            places[drafter.from_model.input] = hidden
        frame, tasks = lowering.body_frame(key, first, self.step, places)
        tasks += self.tasks(self.graph.body, frame)
        if drafter:
            tasks += _lasting(self.tasks(Block(drafter.body_ops), frame))
        return lowering.fuse_tasks(tasks, frame)


def _lasting(tasks: list[Task]) -> list[Task]:
    """The tasks that write more than scratch memory, such as a cache, and those that they need."""
    kept, needed = [], set[Buffer]()
    for task in reversed(tasks):
        if any(at.buffer.place is not None or at.buffer in needed for at in task.writes):
            kept.append(task)
            needed.update(at.buffer for at in task.reads + task.writes)
    return kept[::-1]
