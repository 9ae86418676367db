"""One layer's KV cache, and attention over it.

A page holds each head's keys and then each head's values, as lines of halves or of bytes.
"""

from vkq.backends.cuda.arguments import Cache, Out
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.constants import LOG2_E
from vkq.dispatch.tasks import Range, Task, scratch
from vkq.graph.ops import Attention
from vkq.graph.state import PAGE, CacheShape, KVCache
from vkq.weights.packed import ceil_div, round_up

SHORT_CONTEXT = 4 * PAGE  # past this, decode gains by splitting attention along the context
WIDE_HEAD = 256  # past this, a head's sums overfill the registers, and its page the shared memory
_VALUE_PART = 128  # so several blocks each take this much of its values
_MAX_SPLITS = 32


class KVBuffers:
    def __init__(self, cache: KVCache, shape: CacheShape, heap: Heap) -> None:
        self._cache, self._shape, self._gpu = cache, shape, heap.device
        self._stored = round_up(cache.head_size, 16)
        lines = shape.pages_of(cache) * 2 * cache.kv_heads * PAGE
        self.data = heap.zeros(lines * self._stored * shape.bits // 8)
        self.scales = heap.zeros(4 * lines) if shape.bits == 8 else None

    def staging(self, frame: CudaFrame) -> Range | None:
        """Room for a step's keys and values as halves, if attention is to round and store them.

        It can where no row needs another's, and that saves an 8-bit cache a launch.
        """
        if not (self.scales and self._starts_early(frame)):
            return None
        return scratch(frame.tokens * 4 * self._cache.kv_heads * self._stored)

    def _starts_early(self, frame: CudaFrame) -> bool:
        return frame.attention.distinct_sequences and self._cache.head_size <= WIDE_HEAD

    def attention_tasks(
        self, op: Attention, pages: Range, sinks: Range | None, frame: CudaFrame
    ) -> list[Task]:
        cache, key, tokens, device = op.cache, frame.attention, frame.tokens, self._gpu
        sharing, bits, out = op.heads // cache.kv_heads, self._shape.bits, frame[op.out]
        row_warps = max(ceil_div(sharing, 16), 4 if key.contiguous else 1)
        # Drafts of one sequence share a block too, once reading its cache is most of the work.
        is_tiled = key.contiguous or (key.split_kv and not key.distinct_sequences)
        tile = 16 * row_warps // sharing if is_tiled else 1
        key_warps = 4 if row_warps == 1 else 1
        tiles = ceil_div(tokens, tile)
        values = _VALUE_PART if cache.head_size > WIDE_HEAD else self._stored
        heads = cache.kv_heads * ceil_div(self._stored, values)
        page_bytes = PAGE * ((self._stored + values) * bits // 8 + 32 + 8 * (bits == 8))
        pages_held = device.shared_bytes // page_bytes
        # With two blocks on a processor, one asks for pages while the other multiplies.
        resident = 2 if key.split_kv and not key.contiguous and pages_held >= 4 else 1
        splits = min(resident * device.processors // (heads * tiles), _MAX_SPLITS) * key.split_kv
        wanted = 3 if resident > 1 else 4 if tokens == 1 else 2
        depth = min(pages_held // resident, wanted)
        merging_bytes = 4 * 16 * row_warps * key_warps * (values + 8)

        constants = {"HEAD_SIZE": cache.head_size, "WINDOW": op.window or 0}
        constants |= {"QUERY_HEADS": op.heads, "KV_HEADS": cache.kv_heads, "DEPTH": depth}
        constants |= {"ROW_WARPS": row_warps, "KEY_WARPS": key_warps, "TILE": tile}
        constants |= {"BYTES": bits == 8, "SPLIT": splits > 1, "CAPPED": bool(op.cap)}
        constants["EARLY"] = self._starts_early(frame)
        if values < self._stored:
            constants["VALUES"] = values
        constants |= frame.ring_constants(cache)
        if sinks:
            constants["SINKS"] = True
        parts = out
        if splits > 1:
            parts = scratch(4 * tokens * op.heads * splits * (cache.head_size + 2))
        stored = Cache(self.data, self.scales, None, pages, self._shape.pages_per_sequence)
        if self.scales and (staged := frame.staging.get(cache)):
            stored = stored._replace(data=Out(self.data), scales=Out(self.scales), staged=staged)
        attend = cuda_task(
            "attention",
            constants,
            (heads, tiles, max(splits, 1)),
            32 * row_warps * key_warps,
            max(depth * page_bytes, merging_bytes),
            queries=frame[op.inputs[0]],
            cache=stored,
            step=frame.step,
            out=Out(parts),
            scale=LOG2_E * op.scale,
            cap=LOG2_E * (op.cap or 0),
            **({"sinks": sinks} if sinks else {}),
        )
        if parts is out:
            return [attend]
        constants = {"HEAD_SIZE": cache.head_size, "SPLITS": splits}
        blocks, threads = (op.heads, tokens, 1), round_up(cache.head_size, 32)
        combine = cuda_task(
            "combine", constants, blocks, threads, parts=parts, step=frame.step, out=Out(out)
        )
        return [attend, combine]
