"""A frame for the SPIR-V kernels."""

from collections.abc import Mapping

from vkq.backends.spirv.capabilities import Capabilities
from vkq.dispatch.frame import Frame
from vkq.dispatch.steps import AttentionKey
from vkq.dispatch.tasks import Range, scratch
from vkq.graph.fused import Merge
from vkq.graph.ops import Value
from vkq.graph.state import KVCache
from vkq.weights.packed import round_up


class SpirvFrame(Frame):
    """A frame on a SPIR-V device.

    Kernels are chosen for `caps`, which may be less than the device's if one failed to build.
    """

    row_alignment = 4  # kernels read four floats at a time

    def __init__(
        self,
        caps: Capabilities,
        tokens: int,
        step: Range,
        places: Mapping[Value, Range],
        attention: AttentionKey = AttentionKey(),
    ) -> None:
        super().__init__(tokens, places, attention)
        self.caps, self.step = caps, step
        self.unmerged: dict[Value, Range] = {}
        self.staging: dict[KVCache, Range] = {}  # see cache.py
        self.staging_step = step  # the same rows, with slots that count up from 0
        self.ring_steps: dict[KVCache, Range] = {}  # and with the slots of a cache's rings

    def step_of(self, cache: KVCache) -> Range:
        return self.ring_steps.get(cache, self.step)

    def merge_on_reading(self, op: Merge) -> None:
        """Lays the three inputs side by side, so that a matmul need not wait for their sum."""
        size = 4 * self.tokens * self.stride(op.out)
        gap = round_up(size, max(self.caps.alignment, 16))
        self.unmerged[op.out] = parts = scratch(3 * gap)
        for index, value in enumerate(op.inputs):
            self._places[value] = parts.part(index * gap, size)
