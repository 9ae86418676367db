"""A frame for the CUDA kernels."""

from collections.abc import Mapping

from vkq.backends.cuda.problem import F32
from vkq.dispatch.frame import Frame
from vkq.dispatch.steps import AttentionKey
from vkq.dispatch.tasks import Range
from vkq.graph.ops import Value
from vkq.graph.state import KVCache
from vkq.weights.modes import Mode
from vkq.weights.transform import INT8


class CudaFrame(Frame):
    """A frame on CUDA. Only a standalone matmul lacks a `step`, or has other types or a grid."""

    def __init__(
        self,
        tokens: int,
        step: Range | None,
        places: Mapping[Value, Range],
        attention: AttentionKey = AttentionKey(),
        source_type: int = F32,
        out_type: int = F32,
        grid: Mode = INT8,  # that integer inputs lie on
    ) -> None:
        super().__init__(tokens, places, attention)
        self.step, self.source_type, self.out_type, self.grid = step, source_type, out_type, grid
        self.rings: dict[KVCache, int] = {}  # the pages of each sequence's ring, or 0
        self.staging: dict[KVCache, Range] = {}  # see `KVBuffers.staging`

    def ring_constants(self, cache: KVCache) -> dict[str, int]:
        return {"RING_PAGES": ring} if (ring := self.rings.get(cache)) else {}
