"""The arguments of epilogue.glsl, for a matmul or for the kernel that does RoPE and stores."""

from dataclasses import dataclass

from vkq.backends.spirv.cache import KVBuffers
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.tasks import Constants, spirv_task
from vkq.dispatch.constants import epilogue_constants
from vkq.dispatch.tasks import Range, Task
from vkq.graph.fused import RopeAndStore
from vkq.graph.ops import Value


@dataclass(frozen=True)
class EpilogueArguments:
    constants: Constants
    bindings: dict[str, Range]
    step: Range
    out_stride: int
    first_row: int = 0  # of this matrix, among q, k and v
    values_at: int = 0  # in the binding of the cache, in words


@dataclass(frozen=True)
class SpirvRope:
    """A `RopeAndStore` epilogue whose tables are on the device."""

    epilogue: RopeAndStore
    buffers: KVBuffers
    rope_table: Range
    gains: Range | None
    binds_parts: bool

    def arguments(self, frame: SpirvFrame, out: Value) -> EpilogueArguments:
        epilogue, staged = self.epilogue, frame.staging.get(self.epilogue.cache)
        bindings = {"result": frame[out]} if epilogue.has_queries else {}
        bindings["operand"] = self.rope_table
        cache = staged or self.buffers.shards[0]
        half, keys, values = cache.size // 2, "k" in epilogue.part, "v" in epilogue.part
        # With a half each, the matmuls of keys and of values can share a wave.
        if keys != values and self.binds_parts:
            cache, half = cache.part(half * values, half), 0
        if keys or values:
            bindings["cache"] = cache
        return EpilogueArguments(
            {**epilogue_constants(epilogue)},
            bindings,
            frame.staging_step if staged else frame.step_of(epilogue.cache),
            frame.stride(out) if epilogue.has_queries else 0,
            epilogue.first_head * epilogue.cache.head_size,
            half // 4,
        )

    def task(self, frame: SpirvFrame, source: Range, width: int, out: Value) -> Task:
        """The epilogue as a kernel of its own, on floats [tokens, width]."""
        own, size, norms = (
            self.arguments(frame, out),
            self.epilogue.cache.head_size,
            self.epilogue.norms,
        )
        constants = own.constants | {"THREADS": 64, "PAIR_GAP": size // 2}
        bindings = own.bindings | {"source": source}
        push: Constants = {"rows": width, "first_row": own.first_row, "out_stride": own.out_stride}
        push["values_at"] = own.values_at
        if norms and self.gains:
            bindings["weights"], push["eps"] = self.gains, norms[0].eps
            if self.epilogue.norms_values:
                constants["NORM_VALUES"] = True
        else:
            constants["NORM"] = False
        bindings["step"] = own.step
        return spirv_task("rope_store", constants, bindings, (width // size, frame.tokens, 1), push)
