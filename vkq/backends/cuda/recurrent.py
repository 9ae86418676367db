"""The tasks of the ops that keep recurrent state."""

import math
from dataclasses import dataclass

from vkq.backends.cuda.arguments import Out, StateParts
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.plain import norm_tasks
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.constants import function_constants
from vkq.dispatch.recurrent import (
    CHUNK_THREADS,
    LANES,
    StateBuffer,
    convolution_rows,
    delta_constants,
    head_constants,
    is_chunked,
    new_chunks,
    split_delta,
)
from vkq.dispatch.tasks import Range, Task
from vkq.graph.fused import FusedDelta, GatedConv
from vkq.graph.ops import GatedDelta, ShortConv
from vkq.weights.packed import ceil_div

_THREADS = 256
_CHUNK = 16
_SILU = function_constants("silu")


@dataclass(frozen=True)
class CudaState:
    buffer: StateBuffer
    runs: Range
    sequences: int

    def convolution_tasks(
        self, op: ShortConv, frame: CudaFrame, activate: bool = False
    ) -> list[Task]:
        source, before, after, *_ = *(frame[value] for value in op.inputs), None, None
        rows = convolution_rows(frame)
        task = cuda_task(
            "short_conv",
            _SILU
            | {"ROWS": rows}
            | {"TAPS": len(op.taps), "ACTIVATE": activate, "GATED": isinstance(op, GatedConv)},
            (ceil_div(op.out.width, _THREADS), ceil_div(frame.tokens, rows), 1),
            _THREADS,
            source=source,
            before=before,
            after=after,
            step=frame.step,
            plans=self.runs,
            state=Out(self.buffer.at),
            out=Out(frame[op.out]),
            width=op.out.width,
            taps_at=self.buffer.starts["taps_at"],
            inputs_at=self.buffer.starts["inputs_at"],
        )
        return [task]

    def delta_tasks(self, op: GatedDelta, frame: CudaFrame, fused: bool = False) -> list[Task]:
        if not fused and is_chunked(op, frame.tokens):
            return self._chunked_tasks(op, frame)
        size, (source, betas, alphas, *gates) = (
            op.heads.value_size,
            map(frame.__getitem__, op.inputs),
        )
        threads = LANES * (size if fused else 16 if size % 32 else 32)
        task = cuda_task(
            "gated_delta",
            _SILU | delta_constants(op, threads, fused, _CHUNK),
            (LANES * op.out.width // threads, min(frame.tokens, self.sequences), 1),
            threads,
            source=source,
            betas=betas,
            alphas=alphas,
            gates=gates[0] if gates else None,
            step=frame.step,
            plans=self.runs,
            state=Out(self.buffer.at),
            parts=StateParts(**self.buffer.starts),
            out=Out(frame[op.out]),
            eps=float(op.norm.eps) if isinstance(op, FusedDelta) else 0.0,
        )
        return [task]

    def fused_delta_tasks(self, op: FusedDelta, gains: Range, frame: CudaFrame) -> list[Task]:
        """One kernel in decode, and three or four in prefill."""
        if frame.attention.distinct_sequences:
            return self.delta_tasks(op, frame, fused=True)
        convolution, rule, norm = split_delta(op)
        return [
            *self.convolution_tasks(convolution, frame, activate=True),
            *self.delta_tasks(rule, frame),
            *norm_tasks(norm, gains, frame, gated=True),
        ]

    def _chunked_tasks(self, op: GatedDelta, frame: CudaFrame) -> list[Task]:
        source, betas, alphas = (frame[value] for value in op.inputs[:3])
        runs, constants = min(frame.tokens, self.sequences), _SILU | head_constants(op)
        (count, chunks), columns = (
            new_chunks(op, frame.tokens, runs),
            math.gcd(op.heads.value_size, 64),
        )
        solve = cuda_task(
            "delta_chunks",
            constants,
            (op.heads.keys, count, 1),
            CHUNK_THREADS,
            source=source,
            betas=betas,
            alphas=alphas,
            step=frame.step,
            plans=self.runs,
            rates=self._from("rates_at"),
            chunks=Out(chunks),
        )
        scan = cuda_task(
            "delta_scan",
            constants,
            (op.out.width // columns, runs, 1),
            2 * columns,
            source=source,
            chunks=chunks,
            step=frame.step,
            plans=self.runs,
            matrices=Out(self._from("matrices_at")),
            out=Out(frame[op.out]),
        )
        return [solve, scan]

    def _from(self, part: str) -> Range:
        start = 4 * self.buffer.starts[part]
        return self.buffer.at.part(start, self.buffer.at.size - start)
