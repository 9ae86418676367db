"""The arguments of epilogue.cuh, for a matmul or for the kernel that does RoPE and stores."""

from dataclasses import dataclass, replace

from vkq.backends.cuda.arguments import Epilogue, Out
from vkq.backends.cuda.cache import WIDE_HEAD, KVBuffers
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.constants import epilogue_constants
from vkq.dispatch.tasks import Range, Task
from vkq.graph import fused
from vkq.graph.ops import Value
from vkq.weights.packed import ceil_div


def all_constants(epilogue: fused.Epilogue, frame: CudaFrame) -> dict[str, int]:
    """The constants of epilogue.cuh, which needs every macro whether it is used or not."""
    unused = {"ACTIVATION": 0, "QUERY_HEADS": 0, "KV_HEADS": 0, "BIAS": False, "EXACT": False}
    constants = unused | epilogue_constants(epilogue) | {"OUT_TYPE": frame.out_type}
    if isinstance(epilogue, fused.RopeAndStore):
        constants["PAIR_GAP"] = epilogue.cache.head_size // 2
        constants |= frame.ring_constants(epilogue.cache)
        if epilogue.cache in frame.staging:
            constants["STAGED"] = True
    return constants


@dataclass(frozen=True)
class CudaRope:
    """A `RopeAndStore` epilogue whose tables are on the device."""

    epilogue: fused.RopeAndStore
    buffers: KVBuffers
    rope_table: Range
    gains: Range | None

    def needs_whole_heads(self, frame: CudaFrame) -> bool:
        """Whether the epilogue must be a kernel of its own.

        A matmul's thread holds two elements of a head: too few for a norm or an 8-bit scale. No
        tile spans the widest heads.
        """
        return bool(self.gains or self._scales(frame) or self.epilogue.cache.head_size > WIDE_HEAD)

    def arguments(self, frame: CudaFrame, rows: int, out: Value, bias: Range | None) -> Epilogue:
        queries = self.epilogue.has_queries
        return Epilogue(
            out=Out(frame[out]) if queries else None,
            operand=self.rope_table,
            bias=bias,
            cache=None if self.epilogue.part == "q" else Out(self._lines(frame)),
            step=frame.step,
            tokens=frame.tokens,
            rows=rows,
            stride=out.width if queries else 0,
            first_head=self.epilogue.first_head,
        )

    def with_own_half(self, frame: CudaFrame, task: Task) -> Task:
        """Keys and values share no byte, so for hazards each counts as one half of the cache."""
        part, cache = self.epilogue.part, self._lines(frame)
        if ("k" in part) == ("v" in part):
            return task
        own = cache.part(cache.size // 2 * ("v" in part), cache.size // 2)
        return replace(task, writes=tuple(own if at == cache else at for at in task.writes))

    def task(self, frame: CudaFrame, sums: Range, arguments: Epilogue) -> Task:
        """The epilogue as a kernel of its own, on floats that have their bias already."""
        norms, heads = self.epilogue.norms, arguments.rows // self.epilogue.cache.head_size
        return cuda_task(
            "rope_store",
            all_constants(self.epilogue, frame)
            | ({"NORM_VALUES": True} if self.epilogue.norms_values else {}),
            (ceil_div(heads, 4), frame.tokens, 1),
            128,
            sums=sums,
            gains=self.gains,
            eps=float(norms[0].eps if norms else 0),
            cache_scales=Out(scales) if (scales := self._scales(frame)) else None,
            epi=arguments,
        )

    def _lines(self, frame: CudaFrame) -> Range:
        return frame.staging.get(self.epilogue.cache, self.buffers.data)

    def _scales(self, frame: CudaFrame) -> Range | None:
        return None if self.epilogue.cache in frame.staging else self.buffers.scales
