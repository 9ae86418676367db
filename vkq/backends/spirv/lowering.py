"""A graph whose weights and cache are on a device, and the tasks of its steps."""

import copy
from functools import cached_property

import numpy as np

from vkq.backends.spirv.attention import Reach, attention_tasks, joined
from vkq.backends.spirv.cache import KVBuffers
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.matmul import Chooser, Frame, LayerMemory, SpirvMatmul, stride
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tiles import DECODE_TOKENS
from vkq.dispatch.tasks import Range, Store, Task, scratch
from vkq.errors import DeviceError
from vkq.graph.ops import Attention, CacheLayer, Embed, Graph, Heads, Linear, Merge, Rope
from vkq.graph.passes.fuse import fuse
from vkq.graph.passes.parallel_layers import concurrent_matmuls
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.layout import Weights, upload_weights
from vkq.weights.packed import ceil_div

# Steps are recorded for these numbers of rows. Tiles past the live rows return at once.
ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 512)
# Two microbatches. More would add scratch memory, and a long chunk has little idle time to fill.
MAX_ROWS = 2 * ROW_BUCKETS[-1]
ROW_BYTES = 16  # of a row's state, and of the header before the rows
SETTINGS = np.dtype("f4, u4, f4, f4, f4, u4")  # as sampling.glsl has them
RING = 4  # sampled tokens that each row keeps for the host
MAX_HEAD_ROWS = 64  # logits are wide, so the head takes fewer rows at a time than the body
_SAMPLE_CHUNK = 256


def bucket(rows: int) -> int:
    return next(size for size in ROW_BUCKETS if size >= rows)


class DeviceModel:
    merges_on_reading = True  # which binds parts of a buffer

    def __init__(
        self,
        graph: Graph,
        shape: CacheShape,
        store: Store,
        device: Capabilities,
        choose: Chooser,
    ) -> None:
        self.graph = graph = fuse(graph)
        self.shape, self.device, self.choose = shape, device, choose
        self._caches = {
            layer: KVBuffers.allocate(layer, shape, store, device) for layer in graph.cache_layers
        }
        self._head_tables = self._upload_head_tables(store)
        matmuls = [op for op in (*graph.body, graph.head) if isinstance(op, Linear)]
        self.matmuls = {op: SpirvMatmul(op, store, device) for op in matmuls}
        for op, count in concurrent_matmuls(graph).items():
            self.matmuls[op].concurrent_matmuls = count
        self._tables = {op: self._table(op, store) for op in graph.body if isinstance(op, Embed)}

        self._positions = {
            op: store.upload([op.positions[: shape.context].astype(np.float32)])
            for op in self._tables
            if op.positions is not None
        }

        assert graph.head.out is not None
        self.hidden_bytes = 4 * stride(graph.head.source)
        self.logit_bytes = 4 * stride(graph.head.out)
        widths = [op.projections[0].columns for op in matmuls]
        widths += [sum(p.rows for p in op.projections) for op in matmuls if op is not graph.head]
        self.microbatch_rows = self._rows_that_fit(4 * (max(widths) + 128), ROW_BUCKETS[-1])
        # Two full microbatches make a wavefront, if the head's input has room for both.
        roomy = MAX_ROWS * self.hidden_bytes <= device.binding_bytes
        self.max_rows = (
            MAX_ROWS if roomy and self.microbatch_rows == ROW_BUCKETS[-1] else self.microbatch_rows
        )
        # Sampling lists a key and a token for each logit.
        self.head_rows = self._rows_that_fit(
            3 * self.logit_bytes, min(self.microbatch_rows, MAX_HEAD_ROWS)
        )
        self.step = store.zeros(ROW_BYTES * (1 + self.max_rows))
        self.pages = store.zeros(4 * shape.sequences * shape.pages_per_sequence)
        self.settings = store.zeros(SETTINGS.itemsize * self.head_rows)
        self.hidden = store.zeros(self.hidden_bytes * self.max_rows)
        self.picked = store.zeros(self.hidden_bytes * self.head_rows)  # rows copied from `hidden`
        self.logits = store.zeros(self.logit_bytes * self.head_rows)
        self._history = store.zeros(4 * shape.pages * PAGE)

    def can_start_at(self, row: int) -> bool:
        """Whether a microbatch can start at this row, and have as many."""
        return 2 * row <= self.max_rows and row * self.hidden_bytes % self.device.alignment == 0

    @cached_property
    def decodes_on_matrix_units(self) -> bool:
        products = {loaded.problem(2 * DECODE_TOKENS) for loaded in self.matmuls.values()}
        return all(self.choose(one, self.device).pipeline == "decode_matrix" for one in products)

    def body_tasks(self, tokens: int, reach: Reach, first: int, whole: bool) -> list[Task]:
        """From tokens to `hidden`, for the rows from `first` on. They may be the `whole` step."""
        tasks: list[Task] = []

        def own_step(staged: bool) -> Range:
            tasks.append(self._microbatch_task(first, tokens, staged))
            return tasks[-1].bindings["microbatch"]

        hidden = self.hidden.part(first * self.hidden_bytes, tokens * self.hidden_bytes)
        step = self.step if whole else own_step(staged=False)
        frame = Frame(tokens, step, {self.graph.head.source: hidden})
        for op in self.graph.body if self.merges_on_reading and tokens <= DECODE_TOKENS else ():
            if isinstance(op, Merge):
                frame.merge_on_reading(op, self.device.alignment)
        staging = copy.copy(frame)  # the same values, under a step whose slots count up from 0
        if any(cache.is_staged for cache in self._caches.values()):
            staging.step = own_step(staged=True)
        memory = {
            layer: LayerMemory(cache.target(tokens), *self._head_tables[layer])
            for layer, cache in self._caches.items()
        }
        for op in self.graph.body:
            if isinstance(op, Linear):
                staged = isinstance(op.finish, Heads) and self._caches[op.finish.layer].is_staged
                tasks += self.matmuls[op].tasks(staging if staged else frame, self.choose, memory)
            elif isinstance(op, Attention):
                cache, per_sequence = self._caches[op.layer], self.shape.pages_per_sequence
                tasks += cache.store_tasks(memory[op.layer].cache, step, tokens)
                tasks += attention_tasks(
                    op, frame, reach, cache, self.pages, per_sequence, self.device
                )
                # A joined task states only the product's cost, so it suits short contexts alone.
                if one := not reach.split and joined(tasks[-2], tasks[-1], op.layer, self.device):
                    tasks[-2:] = [one]
            elif isinstance(op, Merge):
                tasks.append(_merge_task(op, frame))
            else:
                tasks += self._embed_tasks(op, frame)
        return tasks

    def head_tasks(self, tokens: int, source: Range) -> list[Task]:
        """From `hidden` or `picked` to `logits`."""
        head = self.graph.head
        assert head.out is not None
        frame = Frame(tokens, self.step, {head.source: source, head.out: self.logits})
        return self.matmuls[head].tasks(frame, self.choose)

    def sample_tasks(self, tokens: int, ring: Range) -> list[Task]:
        """From `logits` to a token in the ring, and in the step's rows for the next run."""
        vocabulary = self.graph.vocabulary
        chunks = ceil_div(vocabulary, _SAMPLE_CHUNK)
        shared = {"settings": self.settings, "pages": self.pages, "step": self.step}
        shared |= {"logits": self.logits, "summaries": scratch(12 * tokens * chunks)}
        lists = scratch(8 * tokens * (vocabulary + chunks))
        push = {"vocabulary": vocabulary, "stride": self.logit_bytes // 4}
        push["pages_per_sequence"] = self.shape.pages_per_sequence
        threads = min(self.device.threads, 256)
        stages = [
            ("sample_scan", 64, {"history": self._history}, (chunks, tokens, 1)),
            ("sample", threads, {"lists": lists, "tokens": ring}, (tokens, 1, 1)),
        ]
        return [
            Task(pipeline(name), {"THREADS": size}, shared | own, groups, push, label=name)
            for name, size, own, groups in stages
        ]

    def _microbatch_task(self, first: int, rows: int, staged: bool) -> Task:
        bindings = {"step": self.step, "microbatch": scratch(ROW_BYTES * (1 + rows))}
        groups, push = (ceil_div(rows, 64), 1, 1), {"first": first, "rows": rows, "staged": staged}
        return Task(
            pipeline("microbatch"), {"THREADS": 64}, bindings, groups, push, label="microbatch"
        )

    def _embed_tasks(self, op: Embed, frame: Frame) -> list[Task]:
        table = self._tables[op]
        constants = table.format.constants()
        constants |= {"THREADS": 64, "OUTPUTS": op.out.width, "ROTATE": op.table.transform.rotate}
        bindings = {"step": frame.step, "result": frame[op.out], "history": self._history}
        if op in self._positions:
            constants["POSITIONS"], bindings["positions"] = True, self._positions[op]
        return [
            Task(
                pipeline("embed"),
                constants,
                bindings | {"weights": shard.at},
                (table.format.blocks, frame.tokens, 1),
                shard.push | {"out_stride": stride(op.out)},
                label="embed",
            )
            for shard in table.shards
        ]

    def _table(self, op: Embed, store: Store) -> Weights:
        if op.table is self.graph.head.projections[0]:
            return self.matmuls[self.graph.head].weights
        return upload_weights([op.table], store, self.device)

    def _upload_head_tables(self, store: Store) -> dict[CacheLayer, tuple[Range, Range | None]]:
        """Each layer's RoPE angles, and the gains of its norms of queries and keys."""
        angles: dict[Rope, Range] = {}
        tables = {}
        for layer in self.graph.cache_layers:
            if layer.rope not in angles:
                # One more than the context: sampling moves a row past the last position.
                positions = np.arange(self.shape.context + 1)
                if len(positions) > (most := self.device.binding_bytes // (4 * layer.head_size)):
                    raise DeviceError(
                        f"this device cannot bind the angles of {self.shape.context} positions: "
                        f"use a context of at most {most - 1}"
                    )
                angles[layer.rope] = store.upload([layer.rope.table(positions)])
            gains = [norm.gain.astype(np.float32) for norm in layer.head_norms or ()]
            tables[layer] = angles[layer.rope], store.upload(gains) if gains else None
        return tables

    def _rows_that_fit(self, row_bytes: int, most: int) -> int:
        limit = min(most, self.device.binding_bytes // row_bytes)
        if limit < 1:
            raise DeviceError(f"one row needs {row_bytes} bytes, more than this device can bind")
        return max(size for size in ROW_BUCKETS if size <= limit)


def _merge_task(op: Merge, frame: Frame) -> Task:
    values = {"first": op.first, "second": op.second, "residual": op.residual, "result": op.out}
    bindings, quads = {name: frame[value] for name, value in values.items()}, stride(op.out) // 4
    groups = ceil_div(quads, 64), frame.tokens, 1
    return Task(pipeline("merge"), {"THREADS": 64}, bindings, groups, {"quads": quads}, "merge")
