"""One layer's KV cache, and attention over it.

A page holds each head's keys and then each head's values, as lines of halves or of bytes.
"""

from dataclasses import dataclass

import numpy as np

from vkq.backends.cuda.gpu import Gpu
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.tasks import Out, Task, kernel_task
from vkq.dispatch.tasks import Range, scratch
from vkq.errors import DeviceError
from vkq.graph.ops import CacheLayer
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.packed import ceil_div, round_up

SHORT_CONTEXT = 4 * PAGE  # past this, decode gains by splitting attention along the context
_WIDEST_HEAD = 256
_MAX_SPLITS = 32


@dataclass(frozen=True)
class Reach:
    """What the attention of a step is recorded for."""

    in_runs: bool = False  # most rows continue the row before them
    apart: bool = False  # no two rows are of one sequence
    far: bool = False  # some see more than SHORT_CONTEXT positions


class KVBuffers:
    def __init__(self, layer: CacheLayer, shape: CacheShape, angles: Range, heap: Heap) -> None:
        if layer.head_size > _WIDEST_HEAD:
            raise DeviceError(
                f"the cuda backend takes heads of up to {_WIDEST_HEAD} elements, "
                f"not {layer.head_size}: use the vulkan backend"
            )
        self.layer, self.angles, self._shape = layer, angles, shape
        self._stored = round_up(layer.head_size, 16)
        lines = shape.pages * 2 * layer.kv_heads * PAGE
        self.data = heap.zeros(lines * self._stored * layer.bits // 8)
        self.scales = heap.zeros(4 * lines) if layer.bits == 8 else None
        gains = [norm.gain.astype(np.float32) for norm in layer.head_norms or ()]
        self.gains = heap.upload(gains) if gains else None

    def attention_tasks(
        self,
        query: Range,
        out: Range,
        step: Range,
        pages: Range,
        tokens: int,
        reach: Reach,
        device: Gpu,
    ) -> list[Task]:
        layer, sharing = self.layer, self.layer.heads // self.layer.kv_heads
        row_warps = max(ceil_div(sharing, 16), 4 if reach.in_runs else 1)
        tile = 16 * row_warps // sharing if reach.in_runs else 1
        key_warps = 4 if row_warps == 1 else 1
        tiles = ceil_div(tokens, tile)
        splits = min(device.processors // (layer.kv_heads * tiles), _MAX_SPLITS) * reach.far
        page_bytes = 2 * PAGE * (2 * self._stored + 16)
        depth = min(device.shared_bytes // page_bytes, 4 if tokens == 1 else 2)
        merging_bytes = 4 * 16 * row_warps * key_warps * (self._stored + 8)

        constants = {"HEAD_SIZE": layer.head_size, "WINDOW": layer.window or 0}
        constants |= {"QUERY_HEADS": layer.heads, "KV_HEADS": layer.kv_heads, "DEPTH": depth}
        constants |= {"ROW_WARPS": row_warps, "KEY_WARPS": key_warps, "TILE": tile}
        constants |= {"BYTES": layer.bits == 8, "SPLIT": splits > 1}
        constants["EARLY"] = reach.apart and layer.bits == 16
        parts = out
        if splits > 1:
            parts = scratch(4 * tokens * layer.heads * splits * (layer.head_size + 2))
        cache = self.data, self.scales, pages, self._shape.pages_per_sequence
        attend = kernel_task(
            "attention",
            constants,
            (layer.kv_heads, tiles, max(splits, 1)),
            32 * row_warps * key_warps,
            *(query, cache, step, Out(parts)),
            shared_bytes=max(depth * page_bytes, merging_bytes),
        )
        if parts is out:
            return [attend]
        constants = {"HEAD_SIZE": layer.head_size, "SPLITS": splits}
        blocks, threads = (layer.heads, tokens, 1), round_up(layer.head_size, 32)
        return [attend, kernel_task("combine", constants, blocks, threads, parts, step, Out(out))]
