"""The tasks of the ops that keep recurrent state."""

from dataclasses import dataclass

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.plain import norm_tasks
from vkq.backends.spirv.tasks import Constants, spirv_task
from vkq.dispatch.recurrent import (
    CHUNK_THREADS,
    LANES,
    StateBuffer,
    convolution_rows,
    delta_constants,
    delta_cost,
    head_constants,
    is_chunked,
    new_chunks,
    split_delta,
)
from vkq.dispatch.tasks import Range, Task
from vkq.graph.fused import FusedDelta, GatedConv
from vkq.graph.ops import GatedDelta, ShortConv, Value
from vkq.weights.packed import ceil_div

_THREADS = 64


@dataclass(frozen=True)
class SpirvState:
    buffer: StateBuffer
    runs: Range
    sequences: int

    def convolution_tasks(
        self, op: ShortConv, frame: SpirvFrame, activate: bool = False
    ) -> list[Task]:
        names, gated = ("source", "before", "after"), isinstance(op, GatedConv)
        constants = {"THREADS": _THREADS, "TAPS": len(op.taps), "ACTIVATE": activate}
        rows = convolution_rows(frame)
        task = spirv_task(
            "short_conv",
            constants | {"GATED": gated, "ROWS": rows},
            self._bindings(frame, dict(zip(names, op.inputs, strict=False)), op.out),
            (ceil_div(op.out.width, _THREADS), ceil_div(frame.tokens, rows), 1),
            self.buffer.starts | {"width": op.out.width, "stride": frame.stride(op.out)},
        )
        return [task]

    def delta_tasks(self, op: GatedDelta, frame: SpirvFrame) -> list[Task]:
        if is_chunked(op, frame.tokens) and _takes_chunks(frame.caps):
            return self._chunked_tasks(op, frame)
        is_roomy = frame.caps.threads >= 2 * _THREADS and op.heads.value_size % 32 == 0
        threads = 2 * _THREADS if is_roomy else _THREADS
        return [self._delta(op, frame, threads, fused=False)]

    def fused_delta_tasks(self, op: FusedDelta, gains: Range, frame: SpirvFrame) -> list[Task]:
        """One kernel in decode, if a workgroup can hold a whole head; or else three or four."""
        threads = LANES * op.heads.value_size
        if frame.attention.distinct_sequences and threads <= frame.caps.threads:
            return [self._delta(op, frame, threads, fused=True)]
        convolution, rule, norm = split_delta(op)
        return [
            *self.convolution_tasks(convolution, frame, activate=True),
            *self.delta_tasks(rule, frame),
            *norm_tasks(norm, gains, frame, gated=True),
        ]

    def _delta(self, op: GatedDelta, frame: SpirvFrame, threads: int, fused: bool) -> Task:
        caps, names = frame.caps, ("source", "betas", "alphas", "gates")
        runs = self._most_runs(frame)
        chunk = min(frame.tokens, 16 if caps.shared_bytes >= 32 << 10 else 8)
        shuffles = "subgroups" in caps.features and caps.subgroup >= LANES
        push: Constants = {"eps": op.norm.eps if isinstance(op, FusedDelta) else 0.0}
        return spirv_task(
            "gated_delta_subgroup" if shuffles and threads % caps.subgroup == 0 else "gated_delta",
            delta_constants(op, threads, fused, chunk) | {"THREADS": threads},
            self._bindings(frame, dict(zip(names, op.inputs, strict=False)), op.out),
            (LANES * op.out.width // threads, runs, 1),
            push | self.buffer.starts,
            cost=delta_cost(op, frame.tokens, runs),
        )

    def _chunked_tasks(self, op: GatedDelta, frame: SpirvFrame) -> list[Task]:
        source, betas, alphas = (frame[value] for value in op.inputs[:3])
        runs, (m, n, k) = self._most_runs(frame), frame.caps.half_unit
        count, chunks = new_chunks(op, frame.tokens, runs)
        shared = {"step": frame.step, "plans": self.runs, "state": self.buffer.at}
        shared |= {"source": source, "chunks": chunks}
        solve = spirv_task(
            "delta_chunks",
            head_constants(op) | {"THREADS": CHUNK_THREADS},
            shared | {"betas": betas, "alphas": alphas},
            (op.heads.keys, count, 1),
            self.buffer.starts,
        )
        sizes = {"THREADS": frame.caps.subgroup, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
        scan = spirv_task(
            "delta_scan",
            head_constants(op) | sizes,
            shared | {"result": frame[op.out]},
            (op.out.width // m, runs, 1),
            self.buffer.starts,
            cost=delta_cost(op, frame.tokens, runs),
        )
        return [solve, scan]

    def _most_runs(self, frame: SpirvFrame) -> int:
        return 1 if frame.attention.contiguous else min(frame.tokens, self.sequences)

    def _bindings(
        self, frame: SpirvFrame, inputs: dict[str, Value], out: Value
    ) -> dict[str, Range]:
        own = {"step": frame.step, "plans": self.runs, "state": self.buffer.at}
        return own | {name: frame[value] for name, value in (inputs | {"result": out}).items()}


def _takes_chunks(caps: Capabilities) -> bool:
    is_roomy = caps.threads >= CHUNK_THREADS and caps.shared_bytes >= 32 << 10
    has_units = pipeline("delta_scan").features <= caps.features
    suits = set(caps.half_unit) <= {8, 16} and not caps.family.has_few_registers
    return is_roomy and has_units and suits
