"""One layer's KV cache on a device.

The q/k/v matmul writes an f16 cache of one binding itself. For any other, it writes a staging
cache with a slot for each row, and a kernel moves that on.
"""

from dataclasses import dataclass
from itertools import accumulate

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.tasks import spirv_task
from vkq.dispatch.tasks import Memory, Range, Task, scratch
from vkq.errors import DeviceMemoryError
from vkq.graph.state import PAGE, CacheShape, KVCache
from vkq.weights.packed import round_up


@dataclass(frozen=True)
class KVBuffers:
    cache: KVCache
    shape: CacheShape
    shards: list[Range]  # each has an equal share of the heads

    @staticmethod
    def allocate(
        cache: KVCache, shape: CacheShape, memory: Memory, device: Capabilities
    ) -> "KVBuffers":
        head_bytes = cache.head_bytes(shape.bits)
        slots = shape.pages_of(cache) * PAGE
        fitting = min(device.binding_bytes // (slots * head_bytes), cache.kv_heads)
        if not fitting:
            most = device.binding_bytes // head_bytes // shape.sequences // PAGE * PAGE
            raise DeviceMemoryError(
                f"a KV cache of {slots} positions is more than this device can bind: "
                f"use a context of at most {most}"
            )
        heads = max(n for n in range(1, fitting + 1) if cache.kv_heads % n == 0)
        size = heads * slots * head_bytes
        return KVBuffers(cache, shape, [memory.zeros(size) for _ in range(cache.kv_heads // heads)])

    @property
    def head_bytes(self) -> int:
        return self.cache.head_bytes(self.shape.bits)

    @property
    def pages_per_sequence(self) -> int:
        return self.shape.pages_per_sequence

    @property
    def is_staged(self) -> bool:
        return len(self.shards) > 1 or self.shape.bits != 16

    @property
    def shard_heads(self) -> int:
        return self.cache.kv_heads // len(self.shards)

    @property
    def constants(self) -> dict[str, int]:
        return {
            "HEAD_SIZE": self.cache.head_size,
            "KV_HEADS": self.cache.kv_heads,
            "SHARD_HEADS": self.shard_heads,
            "BYTES": self.shape.bits == 8,
        }

    @property
    def arrays(self) -> list[Range]:
        """Each shard's keys and values, and then any scales of those."""
        lines = self.shape.pages_of(self.cache) * PAGE * self.shard_heads
        sizes = [lines * self.cache.head_size * self.shape.bits // 8] * 2
        sizes += [4 * lines] * 2 if self.shape.bits == 8 else []
        spans = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
        return [shard.part(*span) for shard in self.shards for span in spans]

    def push(self, shard: int) -> dict[str, int]:
        words = (
            self.shape.pages_of(self.cache) * PAGE * self.shard_heads * self.cache.head_size // 2
        )
        return {"first_head": shard * self.shard_heads, "values_at": words}

    def staging(self, tokens: int) -> Range:
        """Scratch memory for the keys and values of one step."""
        return scratch(round_up(tokens, PAGE) * 4 * self.cache.kv_heads * self.cache.head_size)

    def store_tasks(self, staged: Range | None, step: Range, tokens: int) -> list[Task]:
        return [
            spirv_task(
                "cache_store",
                self.constants | {"THREADS": 64},
                {"staged": staged, "step": step, "cache": shard},
                (2 * self.shard_heads, tokens, 1),
                self.push(index) | {"staged_values_at": staged.size // 8},
            )
            for index, shard in enumerate(self.shards)
            if staged
        ]
