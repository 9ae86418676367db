"""Lowers a graph's ops to tasks for the SPIR-V kernels."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from vkq.backends.spirv import plain
from vkq.backends.spirv.attention import SHORT_CONTEXT, attention_tasks, fuse_qkv_attention
from vkq.backends.spirv.attention_output import fuse_attention_output
from vkq.backends.spirv.cache import KVBuffers
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.epilogue import SpirvRope
from vkq.backends.spirv.experts import SpirvExperts, combine_tasks, copy_task, route_tasks
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.launches import DECODE_TOKENS
from vkq.backends.spirv.matmul import Chooser, SpirvMatmul, upload_for
from vkq.backends.spirv.prefetch import with_prefetch
from vkq.backends.spirv.recurrent import SpirvState
from vkq.backends.spirv.rotation import start_rotations_early
from vkq.backends.spirv.tasks import spirv_task
from vkq.dispatch.lowering import CycleBuffers, Lowered, Lowering, SamplerBuffers, Stage
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.recurrent import StateBuffer
from vkq.dispatch.rows import ROW_BYTES, SAMPLE_CHUNK
from vkq.dispatch.steps import (
    MAX_HEAD_ROWS,
    MAX_ROWS,
    AttentionKey,
    Kind,
    RowLimits,
    StepKey,
    StepRows,
)
from vkq.dispatch.tasks import Memory, Range, Task, scratch
from vkq.dispatch.upload import Weights
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError
from vkq.graph.fused import (
    FusedCombine,
    FusedDelta,
    FusedEmbed,
    FusedExperts,
    FusedHadamard,
    FusedMatmul,
    FusedNorm,
    FusedRope,
    GatedConv,
    Merge,
    Part,
    RopeAndStore,
    Store,
)
from vkq.graph.graph import Block, Graph
from vkq.graph.ops import (
    Attention,
    Binary,
    Combine,
    Concat,
    Embed,
    EmbedPosition,
    ExpertMatmul,
    GatedDelta,
    Hadamard,
    Matmul,
    Norm,
    Op,
    Rope,
    Rotary,
    Route,
    ShortConv,
    Slice,
    StoreKV,
    Unary,
    Value,
)
from vkq.graph.state import CacheShape, KVCache
from vkq.graph.table import OpTable
from vkq.weights.packed import ceil_div, round_up
from vkq.weights.projection import Matrix

# Steps are recorded for these numbers of rows, or as two microbatches of the largest.
ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, MAX_ROWS // 2)


def bucket(rows: int) -> int:
    return next(size for size in ROW_BUCKETS if size >= rows)


class SpirvLowering(Lowering[SpirvFrame]):
    """The lowering that Vulkan and Kompute share.

    Without `binds_parts`, only whole buffers are bound, which rules out microbatches.
    """

    frame_type = SpirvFrame

    def __init__(
        self,
        memory: Memory,
        shape: CacheShape,
        caps: Capabilities,
        choose: Chooser,
        binds_parts: bool = True,
    ) -> None:
        super().__init__(memory, shape)
        self.caps, self.choose, self._binds_parts = caps, choose, binds_parts
        self.matmuls: list[SpirvMatmul] = []
        self._weights: dict[Matrix, Weights] = {}  # which a tied embedding shares
        self._heads: dict[Matrix, Weights] = {}  # which an MTP head shares
        self._paired_queries: set[Value] = set()  # in the order that attention reads
        self._first_readers: dict[KVCache, Attention] = {}

    def held_to(self, caps: Capabilities) -> "SpirvLowering":
        """The same weights and caches, with kernels chosen for these capabilities."""
        twin = copy.copy(self)
        twin.caps = caps
        return twin

    def supports(self, op: Op) -> bool:
        return super().supports(op) and (self._binds_parts or not isinstance(op, Part))

    def begin(self, graph: Graph) -> RowLimits:
        self._caches = {
            cache: KVBuffers.allocate(cache, self.shape, self.memory, self.caps)
            for cache in graph.caches
        }
        self._is_recurrent = bool(graph.states)
        self._merges = graph.body.find(Merge) if self._binds_parts else []
        self._rows_beside = _rows_beside(graph.body)
        self._rows_beside |= _rows_beside(graph.drafter.graph.body) if graph.drafter else {}
        self._hidden_bytes = 4 * SpirvFrame.stride(graph.hidden)
        self._limits = self._row_limits(graph)
        return self._limits

    def step_key(self, kind: Kind, rows: StepRows, overlap: OverlapConfig) -> StepKey:
        recorded = next((size for size in ROW_BUCKETS if size >= rows.tokens), self._limits.step)
        if kind in ("head", "sample"):
            return StepKey(kind, recorded, recorded, AttentionKey(), overlap.serial)
        microbatch = min(recorded, overlap.chunk, self._limits.microbatch)
        if recorded == 2 * DECODE_TOKENS and self._halves_small_batches:
            microbatch = DECODE_TOKENS
        few = microbatch <= DECODE_TOKENS
        split_kv = few and rows.positions > SHORT_CONTEXT
        attention = AttentionKey(
            contiguous=rows.runs == 1 and not few,
            # Where no kernel asks, it would only have steps recorded twice.
            distinct_sequences=(self._is_recurrent or self.shape.bits == 8 or split_kv)
            and rows.sequences == rows.tokens,
            split_kv=split_kv,
        )
        stagger = overlap.decode_stagger if few else overlap.prefill_stagger
        prefetch = overlap.prefetch_bytes if few and microbatch == recorded else 0
        return StepKey(kind, recorded, microbatch, attention, overlap.serial, stagger, prefetch)

    def frame(self, tokens: int, step: Range, places: Mapping[Value, Range]) -> SpirvFrame:
        return SpirvFrame(self.caps, tokens, step, places)

    def body_frame(
        self, key: StepKey, first: int, step: Range, places: Mapping[Value, Range]
    ) -> tuple[SpirvFrame, list[Task]]:
        tokens, tasks = key.microbatch_rows, []

        def own_step(staged: bool, ring: int = 0) -> Range:
            bindings = {"step": step, "microbatch": scratch(ROW_BYTES * (1 + tokens))}
            push, grid = (
                {"first": first, "rows": tokens, "staged": staged},
                (ceil_div(tokens, 64), 1, 1),
            )
            constants = {"THREADS": 64} | ({"RING_PAGES": ring} if ring else {})
            tasks.append(spirv_task("microbatch", constants, bindings, grid, push))
            return bindings["microbatch"]

        rows = step if tokens == key.rows else own_step(staged=False)
        frame = SpirvFrame(self.caps, tokens, rows, places, key.attention)
        for op in self._merges if tokens <= DECODE_TOKENS else ():
            frame.merge_on_reading(op)
        frame.staging = {c: own.staging(tokens) for c, own in self._caches.items() if own.is_staged}
        if frame.staging:
            frame.staging_step = own_step(staged=True)
        rings = {c: ring for c in self._caches if (ring := self.shape.ring_pages(c))}
        steps = {ring: own_step(staged=False, ring=ring) for ring in sorted(set(rings.values()))}
        frame.ring_steps = {cache: steps[ring] for cache, ring in rings.items()}
        return frame, tasks

    def ring_arrays(self) -> list[Range]:
        rings = filter(self.shape.ring_pages, self._caches)
        return [array for cache in rings for array in self._caches[cache].arrays]

    def fuse_tasks(self, tasks: list[Task], frame: SpirvFrame) -> list[Task]:
        tasks = start_rotations_early(tasks, frame.caps)
        # The fused task states only the matmul's cost, so it suits short contexts alone.
        if not frame.attention.split_kv:
            tasks = fuse_qkv_attention(tasks, frame.caps)
        return fuse_attention_output(tasks, frame.caps) if frame.tokens == 1 else tasks

    def with_prefetch(self, waves: Sequence[Wave], budget: int) -> list[Wave]:
        return with_prefetch(waves, budget, self.caps)

    def adjust_task(
        self, tokens: int, logits: Value, buffers: SamplerBuffers, adjustments: Range
    ) -> Task:
        threads = min(self.caps.threads, SAMPLE_CHUNK)
        bound = {"step": buffers.step, "adjustments": adjustments, "logits": buffers.logits}
        push = {"vocabulary": logits.width, "stride": SpirvFrame.stride(logits)}
        grid = (ceil_div(logits.width, threads), tokens, 1)
        return spirv_task("adjust_logits", {"THREADS": threads}, bound, grid, push)

    def score_tasks(
        self, tokens: int, logits: Value, step: Range, source: Range, records: Range
    ) -> tuple[Task, Task]:
        chunks, size = ceil_div(logits.width, SAMPLE_CHUNK), {"THREADS": 64}
        shared = {"step": step, "kept": scratch(4 * tokens * logits.width)}
        shared["summaries"] = scratch(12 * tokens * chunks)
        push, stride = {"vocabulary": logits.width}, {"stride": SpirvFrame.stride(logits)}
        return (
            spirv_task(
                "score_scan", size, shared | {"logits": source}, (chunks, tokens, 1), push | stride
            ),
            spirv_task("score", size, shared | {"records": records}, (tokens, 1, 1), push),
        )

    def sample_tasks(self, tokens: int, logits: Value, buffers: SamplerBuffers) -> list[Task]:
        chunks = ceil_div(logits.width, SAMPLE_CHUNK)
        shared = {"settings": buffers.settings, "pages": self.pages, "step": buffers.step}
        shared |= {"logits": buffers.logits, "summaries": scratch(12 * tokens * chunks)}
        lists = scratch(8 * tokens * (logits.width + chunks))
        push = {"vocabulary": logits.width, "stride": SpirvFrame.stride(logits)}
        push["pages_per_sequence"] = self.shape.pages_per_sequence
        threads = min(self.caps.threads, 256)
        stages = [
            ("sample_scan", 64, {"history": self.history}, (chunks, tokens, 1)),
            ("sample", threads, {"lists": lists, "tokens": buffers.ring}, (tokens, 1, 1)),
        ]
        return [
            spirv_task(name, {"THREADS": size}, shared | own, grid, push)
            for name, size, own, grid in stages
        ]

    def cycle_task(self, stage: Stage, rows: int, buffers: CycleBuffers) -> Task:
        bound = buffers._asdict() | {
            "plans": self.runs,
            "history": self.history,
            "pages": self.pages,
        }
        push = {"rows": rows, "pages_per_sequence": self.shape.pages_per_sequence}
        return spirv_task(
            "draft_cycle", {"THREADS": 64, "STAGE": int(stage)}, bound, (1, 1, 1), push
        )

    def rope_table(self, rotary: Rotary) -> Range:
        if self.shape.context >= (most := self.caps.binding_bytes // (8 * len(rotary.frequencies))):
            raise DeviceError(
                f"this device cannot bind the angles of {self.shape.context} positions: "
                f"use a context of at most {most - 1}"
            )
        return super().rope_table(rotary)

    def _matmul(self, op: FusedMatmul) -> Lowered[SpirvFrame]:
        rope = self._rope(op.epilogue, op.out) if isinstance(op.epilogue, RopeAndStore) else None
        matrix = op.projections[0].matrix
        heads = self._heads if isinstance(op.epilogue, Store) else {}
        loaded = SpirvMatmul(
            op, self.memory, self.caps, None, rope, self.repacker, heads.get(matrix)
        )
        loaded.rows_beside = self._rows_beside.get(op, 0)
        self.matmuls.append(loaded)
        if len(op.projections) == 1:
            self._weights[matrix] = heads[matrix] = loaded.weights
        return lambda frame: loaded.tasks(frame, self.choose)

    def _experts(self, op: FusedExperts) -> Lowered[SpirvFrame]:
        loaded = SpirvExperts(op, self.memory, self.caps, repacker=self.repacker)
        if op.on_host:
            self.expert_staging.add(shard.at for shard in loaded.weights.shards)
        return lambda frame: self.expert_staging.staged(
            loaded.tasks(frame, self.choose),
            op.experts,
            frame.tokens,
            partial(copy_task, frame.caps),
        )

    def _rope(self, epilogue: RopeAndStore, out: Value) -> SpirvRope:
        if epilogue.has_queries:
            self._paired_queries.add(out)
        buffers = self._caches[epilogue.cache]
        return SpirvRope(epilogue, buffers, *self.head_tables(epilogue), self._binds_parts)

    def _rope_and_store(self, op: FusedRope) -> Lowered[SpirvFrame]:
        rope, (source,) = self._rope(op.epilogue, op.out), op.inputs
        return lambda frame: [rope.task(frame, frame[source], source.width, op.out)]

    def _attention(self, op: Attention) -> Lowered[SpirvFrame]:
        query, before = op.inputs[0], None
        if query not in self._paired_queries:
            query = Value(query.width)
            epilogue = RopeAndStore("q", op.cache, op.heads)
            before = self._rope_and_store(FusedRope(op.inputs[:1], query, epilogue))
        buffers, pages, sinks = (
            self._caches[op.cache],
            self.page_table(op.cache),
            self.sink_table(op),
        )
        is_first_reader = self._first_readers.setdefault(op.cache, op) is op

        def tasks(frame: SpirvFrame) -> list[Task]:
            staged = frame.staging.get(op.cache) if is_first_reader else None
            # Where no row needs another's key, the store shares the next matmul's wave.
            key = frame.attention
            late = self.shape.bits == 8 and key.distinct_sequences and not key.contiguous
            stores = buffers.store_tasks(staged, frame.step_of(op.cache), frame.tokens)
            attend = attention_tasks(
                op, frame[query], frame, buffers, pages, sinks, staged if late else None
            )
            first = before(frame) if before else []
            return first + (attend + stores if late else stores + attend)

        return tasks

    def _embed(self, op: Embed, positions: Range | None = None) -> Lowered[SpirvFrame]:
        table = self._weights.get(op.table.matrix) or upload_for(
            [op.table],
            self.memory.on_host() if op.on_host else self.memory,
            self.caps,
            repacker=self.repacker,
        )
        self._weights[op.table.matrix] = table
        constants = table.format.constants()
        constants |= {"THREADS": 64, "OUTPUTS": op.out.width, "ROTATE": op.table.transform.rotate}
        tables = {"history": self.history}
        if positions:
            constants["POSITIONS"], tables["positions"] = True, positions
        return lambda frame: [
            spirv_task(
                "embed",
                constants,
                {"step": frame.step, "result": frame[op.out], **tables, "weights": shard.at},
                (table.format.blocks, frame.tokens, 1),
                shard.push | {"out_stride": frame.stride(op.out)},
            )
            for shard in table.shards
        ]

    def _state(self, op: ShortConv | GatedDelta) -> SpirvState:
        buffer = StateBuffer.allocate(
            op, self.shape.state_slots, self.memory, self.caps.binding_bytes
        )
        return SpirvState(buffer, self.runs, self.shape.sequences)

    def _convolution(self, op: ShortConv) -> Lowered[SpirvFrame]:
        return partial(self._state(op).convolution_tasks, op)

    def _hadamard(self, op: Hadamard) -> Lowered[SpirvFrame]:
        return partial(plain.hadamard_tasks, op, self.hadamard_table(op))

    loaders = OpTable(
        "the SPIR-V lowering",
        {
            Embed: _embed,
            EmbedPosition: lambda self, op: partial(
                plain.position_tasks, op, self.position_table(op.table)
            ),
            Matmul: lambda self, op: self._matmul(FusedMatmul.of(op)),
            Norm: lambda self, op: partial(plain.norm_tasks, op, self.norm_table(op)),
            Unary: lambda self, op: partial(plain.unary_tasks, op),
            Binary: lambda self, op: partial(plain.binary_tasks, op),
            Slice: lambda self, op: partial(plain.slice_tasks, op),
            Concat: lambda self, op: partial(plain.binary_tasks, op),
            Rope: lambda self, op: partial(plain.rope_tasks, op, self.rope_table(op.rotary)),
            StoreKV: lambda self, op: self._rope_and_store(FusedRope.of(op)),
            Attention: _attention,
            Hadamard: _hadamard,
            ShortConv: _convolution,
            GatedDelta: lambda self, op: partial(self._state(op).delta_tasks, op),
            Route: lambda self, op: partial(route_tasks, op, self.route_table(op)),
            ExpertMatmul: lambda self, op: self._experts(FusedExperts.plain(op)),
            Combine: lambda self, op: partial(combine_tasks, op),
            FusedExperts: _experts,
            FusedCombine: lambda self, op: partial(combine_tasks, op),
            FusedHadamard: _hadamard,
            GatedConv: _convolution,
            FusedDelta: lambda self, op: partial(
                self._state(op).fused_delta_tasks, op, self.norm_table(op.norm)
            ),
            FusedEmbed: lambda self, op: self._embed(op, self.position_table(op.positions)),
            FusedMatmul: _matmul,
            FusedNorm: lambda self, op: partial(plain.norm_tasks, op, self.norm_table(op)),
            FusedRope: _rope_and_store,
            Part: lambda self, op: lambda frame: frame.place_part(op),
            Merge: lambda self, op: partial(plain.merge_tasks, op),
        },
    )

    @cached_property
    def _halves_small_batches(self) -> bool:
        """Whether 16 rows go as two microbatches on the decode kernels.

        Without `decode_matrix` they would get a prefill tile so thin that it waits on every load.
        """
        aligned = DECODE_TOKENS * self._hidden_bytes % self.caps.alignment == 0
        problems = {loaded.problem(2 * DECODE_TOKENS) for loaded in self.matmuls}
        is_thin = any(self.choose(p, self.caps).pipeline.startswith("prefill") for p in problems)
        return self._binds_parts and aligned and is_thin

    def _row_limits(self, graph: Graph) -> RowLimits:
        widths = [op.out.width for op in graph.bodies.ops]
        widths += [op.rows for op in graph.bodies.find(FusedMatmul)]
        microbatch = self._rows_that_fit(4 * (round_up(max(widths), 128) + 128), ROW_BUCKETS[-1])
        # Two full microbatches make a wavefront, if the head's input has room for both.
        roomy = self._binds_parts and MAX_ROWS * self._hidden_bytes <= self.caps.binding_bytes
        step = MAX_ROWS if roomy and microbatch == ROW_BUCKETS[-1] else microbatch
        # Sampling lists a key and a token for each logit.
        head = self._rows_that_fit(
            12 * SpirvFrame.stride(graph.logits), min(microbatch, MAX_HEAD_ROWS)
        )
        return RowLimits(step, microbatch, head)

    def _rows_that_fit(self, row_bytes: int, most: int) -> int:
        limit = min(most, self.caps.binding_bytes // row_bytes)
        if limit < 1:
            raise DeviceError(f"one row needs {row_bytes} bytes, more than this device can bind")
        return max(size for size in ROW_BUCKETS if size <= limit)


def _rows_beside(body: Block) -> dict[Op, int]:
    """Counts, for each matmul, the rows of the others with as long a chain of ops before them."""
    depths: dict[Value, int] = {}
    for op in body.ops:
        before = max((depths.get(value, 0) for value in op.inputs), default=0)
        depths[op.out] = before + (not isinstance(op, Part))
    matmuls, rows = body.find(FusedMatmul), Counter[int]()
    for matmul in matmuls:
        rows[depths[matmul.out]] += matmul.rows
    return {matmul: rows[depths[matmul.out]] - matmul.rows for matmul in matmuls}
