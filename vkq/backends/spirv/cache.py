"""One layer's KV cache on a device.

The q/k/v product writes an f16 cache of one binding itself. For any other, it writes a staging
cache with a slot for each row, and a kernel moves that on.
"""

from dataclasses import dataclass

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import pipeline
from vkq.dispatch.tasks import Range, Store, Task, scratch
from vkq.errors import DeviceError
from vkq.graph.ops import CacheLayer
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.packed import round_up


@dataclass(frozen=True)
class KVBuffers:
    layer: CacheLayer
    shards: list[Range]  # each has an equal share of the heads
    slots: int

    @staticmethod
    def allocate(
        layer: CacheLayer, shape: CacheShape, store: Store, device: Capabilities
    ) -> "KVBuffers":
        slots = shape.pages * PAGE
        fitting = min(device.binding_bytes // (slots * layer.head_bytes), layer.kv_heads)
        if not fitting:
            most = device.binding_bytes // layer.head_bytes // shape.sequences // PAGE * PAGE
            raise DeviceError(
                f"a KV cache of {slots} positions is more than this device can bind: "
                f"use a context of at most {most}"
            )
        heads = max(n for n in range(1, fitting + 1) if layer.kv_heads % n == 0)
        size = heads * slots * layer.head_bytes
        return KVBuffers(layer, [store.zeros(size) for _ in range(layer.kv_heads // heads)], slots)

    @property
    def is_staged(self) -> bool:
        return len(self.shards) > 1 or self.layer.bits != 16

    @property
    def shard_heads(self) -> int:
        return self.layer.kv_heads // len(self.shards)

    @property
    def constants(self) -> dict[str, int]:
        return {
            "HEAD_SIZE": self.layer.head_size,
            "KV_HEADS": self.layer.kv_heads,
            "SHARD_HEADS": self.shard_heads,
            "BYTES": self.layer.bits == 8,
        }

    def push(self, shard: int) -> dict[str, int]:
        words = self.slots * self.shard_heads * self.layer.head_size // 2
        return {"first_head": shard * self.shard_heads, "scales_at": words}

    def target(self, tokens: int) -> Range:
        """Where the product of a step of so many rows writes."""
        if not self.is_staged:
            return self.shards[0]
        return scratch(round_up(tokens, PAGE) * 4 * self.layer.kv_heads * self.layer.head_size)

    def store_tasks(self, target: Range, step: Range, tokens: int) -> list[Task]:
        return [
            Task(
                pipeline("cache_store"),
                self.constants | {"THREADS": 64},
                {"staged": target, "step": step, "cache": shard},
                (2 * self.shard_heads, tokens, 1),
                self.push(index),
                label="cache_store",
            )
            for index, shard in enumerate(self.shards if self.is_staged else ())
        ]
