"""Lowers a graph's ops to tasks for the CUDA kernels."""

from collections.abc import Mapping
from functools import partial

from vkq.backends.cuda import plain
from vkq.backends.cuda.arguments import Out, Sampler
from vkq.backends.cuda.cache import SHORT_CONTEXT, KVBuffers
from vkq.backends.cuda.epilogue import CudaRope
from vkq.backends.cuda.experts import CudaExperts, combine_tasks, copy_task, route_tasks
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.matmul import Chooser, CudaMatmul, CudaWeights
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.problem import DECODE_TOKENS, F32, format_constants
from vkq.backends.cuda.recurrent import CudaState
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.lowering import CycleBuffers, Lowered, Lowering, SamplerBuffers, Stage
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.recurrent import StateBuffer
from vkq.dispatch.rows import SAMPLE_CHUNK
from vkq.dispatch.steps import MAX_ROWS, AttentionKey, Kind, RowLimits, StepKey, StepRows
from vkq.dispatch.tasks import Range, Task, scratch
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
    GatePair,
    Merge,
    Part,
    RopeAndStore,
    Store,
)
from vkq.graph.graph import Graph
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
    Route,
    ShortConv,
    Slice,
    StoreKV,
    Unary,
    Value,
)
from vkq.graph.state import CacheShape
from vkq.graph.table import OpTable
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import ceil_div
from vkq.weights.projection import Matrix

_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, MAX_ROWS)  # steps are recorded for these


class CudaLowering(Lowering[CudaFrame]):
    frame_type = CudaFrame

    def __init__(self, heap: Heap, shape: CacheShape, choose: Chooser) -> None:
        super().__init__(heap, shape)
        self._heap, self.choose = heap, choose
        self._weights: dict[Matrix, CudaWeights] = {}  # which a tied embedding shares
        self._heads: dict[Matrix, CudaWeights] = {}  # which an MTP head shares

    def supports(self, op: Op) -> bool:
        if isinstance(op, FusedExperts) and isinstance(op.projections[0].matrix, DenseMatrix):
            return len(op.projections) == 1  # float matrices are not stacked tile by tile
        return super().supports(op)

    def begin(self, graph: Graph) -> RowLimits:
        self._caches = {cache: KVBuffers(cache, self.shape, self._heap) for cache in graph.caches}
        return RowLimits()

    def step_key(self, kind: Kind, rows: StepRows, overlap: OverlapConfig) -> StepKey:
        recorded = next(size for size in _ROW_BUCKETS if size >= rows.tokens)
        attention = AttentionKey()
        if kind in ("body", "decode"):
            attention = AttentionKey(
                contiguous=rows.tokens > DECODE_TOKENS and 8 * (rows.runs - 1) < rows.tokens,
                distinct_sequences=rows.sequences == rows.tokens,
                split_kv=rows.positions > SHORT_CONTEXT,
            )
        return StepKey(kind, recorded, recorded, attention, overlap.serial)

    def frame(self, tokens: int, step: Range, places: Mapping[Value, Range]) -> CudaFrame:
        return CudaFrame(tokens, step, places)

    def body_frame(
        self, key: StepKey, first: int, step: Range, places: Mapping[Value, Range]
    ) -> tuple[CudaFrame, list[Task]]:
        frame = CudaFrame(key.rows, step, places, key.attention)
        frame.rings = {cache: self.shape.ring_pages(cache) for cache in self._caches}
        staging = {cache: own.staging(frame) for cache, own in self._caches.items()}
        frame.staging = {cache: at for cache, at in staging.items() if at}
        return frame, []

    def ring_arrays(self) -> list[Range]:
        rings = (own for cache, own in self._caches.items() if self.shape.ring_pages(cache))
        return [array for own in rings for array in (own.data, own.scales) if array]

    def adjust_task(
        self, tokens: int, logits: Value, buffers: SamplerBuffers, adjustments: Range
    ) -> Task:
        return cuda_task(
            "adjust_logits",
            {},
            (ceil_div(logits.width, SAMPLE_CHUNK), tokens, 1),
            SAMPLE_CHUNK,
            step=buffers.step,
            adjustments=adjustments,
            logits=Out(buffers.logits),
            vocabulary=logits.width,
        )

    def score_tasks(
        self, tokens: int, logits: Value, step: Range, source: Range, records: Range
    ) -> tuple[Task, Task]:
        chunks = ceil_div(logits.width, SAMPLE_CHUNK)
        kept, summaries = scratch(4 * tokens * logits.width), Out(scratch(16 * tokens * chunks))
        scan = cuda_task(
            "score_scan",
            {},
            (chunks, tokens, 1),
            SAMPLE_CHUNK,
            step=step,
            logits=source,
            kept=Out(kept),
            summaries=summaries,
            vocabulary=logits.width,
        )
        score = cuda_task(
            "score",
            {},
            (tokens, 1, 1),
            128,
            step=step,
            kept=kept,
            summaries=summaries,
            records=Out(records),
            vocabulary=logits.width,
        )
        return scan, score

    def sample_tasks(self, tokens: int, logits: Value, buffers: SamplerBuffers) -> list[Task]:
        chunks = ceil_div(logits.width, SAMPLE_CHUNK)
        sampler = Sampler(buffers.settings, self.pages, self.shape.pages_per_sequence, logits.width)
        summaries = scratch(16 * tokens * chunks)
        scan = cuda_task(
            "sample_scan",
            {},
            (chunks, tokens, 1),
            SAMPLE_CHUNK,
            sampler=sampler,
            step=buffers.step,
            history=self.history,
            logits=Out(buffers.logits),
            summaries=Out(summaries),
        )
        draw = cuda_task(
            "sample",
            {},
            (tokens, 1, 1),
            512,
            sampler=sampler,
            step=Out(buffers.step),
            logits=buffers.logits,
            summaries=summaries,
            lists=Out(scratch(8 * tokens * (logits.width + chunks))),
            tokens=Out(buffers.ring),
        )
        return [scan, draw]

    def cycle_task(self, stage: Stage, rows: int, buffers: CycleBuffers) -> Task:
        return cuda_task(
            "draft_cycle",
            {"STAGE": int(stage)},
            (1, 1, 1),
            32,
            step=Out(buffers.step),
            cycle=Out(buffers.cycle),
            drawn=buffers.drawn,
            results=Out(buffers.results),
            plans=Out(self.runs),
            history=self.history,
            pages=self.pages,
            rows=rows,
            pages_per_sequence=self.shape.pages_per_sequence,
        )

    def _matmul(self, op: FusedMatmul) -> Lowered[CudaFrame]:
        rope = self._rope(op.epilogue) if isinstance(op.epilogue, RopeAndStore) else None
        matrix = op.projections[0].matrix
        heads = self._heads if isinstance(op.epilogue, Store) else {}
        loaded = CudaMatmul(op, self._heap, False, heads.get(matrix), rope, self.repacker)
        if len(op.projections) == 1:
            self._weights[matrix] = heads[matrix] = loaded.weights
        return lambda frame: loaded.tasks(frame, self.choose)

    def _experts(self, op: FusedExperts) -> Lowered[CudaFrame]:
        heap = self._heap.on_host() if op.on_host else self._heap
        weights = CudaWeights(
            op.projections, heap, isinstance(op.epilogue, GatePair), self.repacker
        )
        loaded = CudaExperts(op, self._heap, weights=weights)
        if op.on_host:
            self.expert_staging.add([weights.parts["planes"]])
        return lambda frame: self.expert_staging.staged(
            loaded.tasks(frame, self.choose), op.experts, frame.tokens, copy_task
        )

    def _rope(self, epilogue: RopeAndStore) -> CudaRope:
        return CudaRope(epilogue, self._caches[epilogue.cache], *self.head_tables(epilogue))

    def _rope_and_store(self, op: FusedRope) -> Lowered[CudaFrame]:
        rope, (source,) = self._rope(op.epilogue), op.inputs
        return lambda frame: [
            rope.task(frame, frame[source], rope.arguments(frame, source.width, op.out, None))
        ]

    def _attention(self, op: Attention) -> Lowered[CudaFrame]:
        return partial(
            self._caches[op.cache].attention_tasks,
            op,
            self.page_table(op.cache),
            self.sink_table(op),
        )

    def _embed(self, op: Embed, positions: Range | None = None) -> Lowered[CudaFrame]:
        table = self._weights.get(op.table.matrix) or CudaWeights(
            [op.table], self._heap.on_host() if op.on_host else self._heap, repacker=self.repacker
        )
        self._weights[op.table.matrix] = table
        constants = format_constants(table.format) | {
            "OUTPUTS": op.out.width,
            "ROTATE": op.table.transform.rotate,
            "DENSE": table.dense is not None,
            "TABLE_TYPE": table.dense.type if table.dense else F32,
        }
        return lambda frame: [
            cuda_task(
                "embed",
                constants,
                (ceil_div(op.out.width, 4 * 128), frame.tokens, 1),
                128,
                table=table.argument,
                positions=positions,
                step=frame.step,
                out=Out(frame[op.out]),
                history=Out(self.history),
            )
        ]

    def _state(self, op: ShortConv | GatedDelta) -> CudaState:
        buffer = StateBuffer.allocate(op, self.shape.state_slots, self.memory)
        return CudaState(buffer, self.runs, self.shape.sequences)

    def _convolution(self, op: ShortConv) -> Lowered[CudaFrame]:
        return partial(self._state(op).convolution_tasks, op)

    def _hadamard(self, op: Hadamard) -> Lowered[CudaFrame]:
        return partial(plain.hadamard_tasks, op, self.hadamard_table(op))

    loaders = OpTable(
        "the CUDA lowering",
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
            Concat: lambda self, op: partial(plain.concat_tasks, op),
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
