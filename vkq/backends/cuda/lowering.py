"""A graph whose weights and cache are on the GPU, and the tasks of its steps."""

import numpy as np

from vkq.backends.cuda.cache import KVBuffers, Reach
from vkq.backends.cuda.matmul import Chooser, CudaMatmul, Frame, Weights
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.problem import F32, format_constants
from vkq.backends.cuda.tasks import Out, Task, kernel_task
from vkq.backends.spirv.lowering import MAX_HEAD_ROWS, MAX_ROWS, ROW_BYTES, SETTINGS
from vkq.dispatch.tasks import Range, scratch
from vkq.graph.ops import Attention, Embed, Graph, Heads, Linear, Merge
from vkq.graph.passes.fuse import fuse
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.packed import ceil_div

_SAMPLE_CHUNK = 256


class CudaModel:
    def __init__(self, graph: Graph, shape: CacheShape, heap: Heap, choose: Chooser) -> None:
        self.graph = graph = fuse(graph)
        self._shape, self._device, self.choose = shape, heap.device, choose
        positions = np.arange(shape.context + 1)  # sampling moves a row past the last
        ropes = dict.fromkeys(layer.rope for layer in graph.cache_layers)
        angles = {rope: heap.upload([rope.table(positions)]) for rope in ropes}
        self._caches = {
            layer: KVBuffers(layer, shape, angles[layer.rope], heap) for layer in graph.cache_layers
        }
        ops = *graph.body, graph.head
        self._linears = {op: CudaMatmul(op, heap) for op in ops if isinstance(op, Linear)}
        self._tables = {op: self._upload_table(op, heap) for op in ops if isinstance(op, Embed)}

        self.hidden_bytes, self.logit_bytes = 4 * graph.head.source.width, 4 * graph.vocabulary
        self.step = heap.zeros(ROW_BYTES * (1 + MAX_ROWS))
        self.pages = heap.zeros(4 * shape.sequences * shape.pages_per_sequence)
        self.settings = heap.zeros(SETTINGS.itemsize * MAX_HEAD_ROWS)
        self.hidden = heap.zeros(self.hidden_bytes * MAX_ROWS)
        self.picked = heap.zeros(self.hidden_bytes * MAX_HEAD_ROWS)  # rows copied from `hidden`
        self.logits = heap.zeros(self.logit_bytes * MAX_HEAD_ROWS)
        self._history = heap.zeros(4 * shape.pages * PAGE)

    def body_tasks(self, tokens: int, reach: Reach) -> list[Task]:
        """From tokens to `hidden`."""
        frame = Frame(tokens, self.step, {self.graph.head.source: self.hidden})
        tasks: list[Task] = []
        for op in self.graph.body:
            if isinstance(op, Linear):
                cache = self._caches[op.finish.layer] if isinstance(op.finish, Heads) else None
                tasks += self._linears[op].tasks(frame, self.choose, cache)
            elif isinstance(op, Attention):
                tasks += self._caches[op.layer].attention_tasks(
                    frame[op.query],
                    frame[op.out],
                    self.step,
                    self.pages,
                    tokens,
                    reach,
                    self._device,
                )
            else:
                tasks.append(_merge(op, frame) if isinstance(op, Merge) else self._embed(op, frame))
        return tasks

    def head_tasks(self, tokens: int, source: Range) -> list[Task]:
        """From `hidden` or `picked` to `logits`."""
        head = self.graph.head
        assert head.out is not None
        frame = Frame(tokens, self.step, {head.source: source, head.out: self.logits})
        return self._linears[head].tasks(frame, self.choose)

    def sample_tasks(self, tokens: int, ring: Range) -> list[Task]:
        """From `logits` to a token in the ring, and in the step's rows for the next run."""
        vocabulary = self.graph.vocabulary
        chunks = ceil_div(vocabulary, _SAMPLE_CHUNK)
        sampler = self.settings, self.pages, self._shape.pages_per_sequence, vocabulary
        summaries, lists = (
            scratch(16 * tokens * chunks),
            scratch(8 * tokens * (vocabulary + chunks)),
        )
        scan = sampler, self.step, self._history, Out(self.logits), Out(summaries)
        draw = sampler, Out(self.step), self.logits, summaries, Out(lists), Out(ring)
        return [
            kernel_task("sample_scan", {}, (chunks, tokens, 1), _SAMPLE_CHUNK, *scan),
            kernel_task("sample", {}, (tokens, 1, 1), 512, *draw),
        ]

    def _upload_table(self, op: Embed, heap: Heap) -> tuple[Weights, Range | None]:
        """The embedding, and the vectors of the positions if it has any."""
        head = self._linears[self.graph.head]
        table = head.weights if op.table is head.op.projections[0] else Weights([op.table], heap)
        if op.positions is None:
            return table, None
        return table, heap.upload([op.positions[: self._shape.context].astype(np.float32)])

    def _embed(self, op: Embed, frame: Frame) -> Task:
        table, positions = self._tables[op]
        constants = format_constants(table.format) | {
            "OUTPUTS": op.out.width,
            "ROTATE": op.table.transform.rotate,
            "DENSE": table.dense is not None,
            "TABLE_TYPE": table.dense.type if table.dense else F32,
        }
        blocks = ceil_div(op.out.width, 4 * 128), frame.tokens, 1
        arguments = table.structure, positions, self.step, Out(frame[op.out]), Out(self._history)
        return kernel_task("embed", constants, blocks, 128, *arguments)


def _merge(op: Merge, frame: Frame) -> Task:
    count = frame.tokens * op.out.width
    arguments = frame[op.first], frame[op.second], frame[op.residual], Out(frame[op.out]), count
    return kernel_task("merge", {}, (ceil_div(count, 256), 1, 1), 256, *arguments)
