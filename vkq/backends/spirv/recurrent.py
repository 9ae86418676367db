"""The tasks of the ops that keep recurrent state."""

from dataclasses import dataclass

from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.plain import norm_tasks
from vkq.backends.spirv.tasks import Constants, spirv_task
from vkq.dispatch.recurrent import LANES, StateBuffer, delta_constants, delta_cost, split_delta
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
        task = spirv_task(
            "short_conv",
            constants | {"GATED": gated},
            self._bindings(frame, dict(zip(names, op.inputs, strict=False)), op.out),
            (ceil_div(op.out.width, _THREADS), frame.tokens, 1),
            self.buffer.starts | {"width": op.out.width, "stride": frame.stride(op.out)},
        )
        return [task]

    def delta_tasks(self, op: GatedDelta, frame: SpirvFrame) -> list[Task]:
        is_roomy = frame.caps.threads >= 2 * _THREADS and op.heads.value_size % 32 == 0
        threads = 2 * _THREADS if is_roomy else _THREADS
        return [self._delta(op, frame, threads, fused=False)]

    def fused_delta_tasks(self, op: FusedDelta, gains: Range, frame: SpirvFrame) -> list[Task]:
        """One kernel in decode, if a workgroup can hold a whole head; or else three."""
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
        runs = 1 if frame.attention.contiguous else min(frame.tokens, self.sequences)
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

    def _bindings(
        self, frame: SpirvFrame, inputs: dict[str, Value], out: Value
    ) -> dict[str, Range]:
        own = {"step": frame.step, "plans": self.runs, "state": self.buffer.at}
        return own | {name: frame[value] for name, value in (inputs | {"result": out}).items()}
