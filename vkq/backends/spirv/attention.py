"""FairLock an Attention into tasks."""

import math
from dataclasses import dataclass, replace

from vkq.backends.spirv.cache import KVBuffers
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.limits import shared_bytes, specialization
from vkq.backends.spirv.matmul import Frame
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.tiles import DECODE_TOKENS
from vkq.dispatch.tasks import Cost, Range, Task, scratch
from vkq.graph.ops import Attention, CacheLayer
from vkq.weights.packed import ceil_div

# Past this many positions, splitting saves more than the combining dispatch costs.
_SHORT_CONTEXT = 1024
_MAX_SPLITS = 32
_MATRIX_SUBGROUPS = 4
# For one query head, its key and its value. Past this, so few workgroups are slower than a barrier.
_MAX_JOINED_WEIGHTS = 200_000
_JOINED_THREADS = 512


@dataclass(frozen=True)
class Reach:
    """What the choice of attention kernel needs to know of a step."""

    split: bool = False
    one_run: bool = False  # many rows, at consecutive positions of one sequence

    @staticmethod
    def of(tokens: int, positions: int, consecutive: bool = False) -> "Reach":
        few = tokens <= DECODE_TOKENS
        return Reach(split=few and positions > _SHORT_CONTEXT, one_run=consecutive and not few)


def attention_tasks(
    op: Attention,
    frame: Frame,
    reach: Reach,
    cache: KVBuffers,
    pages: Range,
    per_sequence: int,
    device: Capabilities,
) -> list[Task]:
    layer = op.layer
    name, constants = (reach.one_run and _matrix_kernel(layer, device)) or _row_kernel(
        layer, frame.tokens, reach, device
    )
    constants |= cache.constants
    constants |= {"QUERY_HEADS": layer.heads, "WINDOW": min(layer.window or 0, 1 << 30)}
    splits, out, shards = constants.get("SPLITS", 1), frame[op.out], len(cache.shards)
    if name == "attention_matrix":
        tiles = ceil_div(frame.tokens, _MATRIX_SUBGROUPS * device.half_unit[0])
        groups = layer.heads // shards, tiles, 1
    else:
        groups = splits, layer.heads // shards // constants["HEADS"], frame.tokens
    shares = scratch(4 * frame.tokens * layer.heads * splits * (layer.head_size + 2))
    bindings = {"query": frame[op.query], "step": frame.step, "pages": pages}
    push = {"pages_per_sequence": per_sequence, "scale": math.log2(math.e) / layer.head_size**0.5}
    cost = Cost(
        frame.tokens, 2 * op.out.width // shards, cache.shard_heads * layer.head_bytes, True
    )
    attend = [
        Task(
            pipeline(name),
            constants,
            bindings | {"cache": shard, "result": shares if splits > 1 else out},
            groups,
            push | cache.push(index),
            label=name,
            cost=cost,
        )
        for index, shard in enumerate(cache.shards)
    ]
    if splits == 1:
        return attend
    combine = Task(
        pipeline("attention_combine"),
        constants | {"THREADS": 64},
        {"shares": shares, "result": out},
        (ceil_div(op.out.width, 64), frame.tokens, 1),
        label="attention_combine",
    )
    return [*attend, combine]


def joined(product: Task, attention: Task, layer: CacheLayer, device: Capabilities) -> Task | None:
    """One task in place of these two of a lone token, if the product is small enough for that."""
    own, pairs = product.constants, 3 * layer.head_size // 2
    if (
        (product.pipeline.name, attention.pipeline.name) != ("decode_fused", "attention_subgroup")
        or not device.is_gpu  # where a barrier costs little, and repeated work much
        or product.cost.rows > 1
        or product.push["rows"] != (layer.heads + 2 * layer.kv_heads) * layer.head_size
        or product.bindings.get("cache") != attention.bindings["cache"]
        or 2 * pairs * own["COLUMNS"] > _MAX_JOINED_WEIGHTS
        or pairs % device.subgroup
        or pairs > min(device.threads, _JOINED_THREADS)
    ):
        return None
    blocks = ceil_div(int(own["COLUMNS"]), int(own["WIDTH"]))
    slices = ceil_div(blocks, ceil_div(blocks, min(device.threads, _JOINED_THREADS) // pairs))
    constants = {**own, "THREADS": pairs * slices, "PAIRS": pairs}
    constants["AHEAD"] = 2 if blocks > slices and own["MAX_PLANES"] * own["WIDTH"] <= 256 else 1
    constants |= {name: attention.constants[name] for name in ("HEAD_LANES", "WINDOW")}
    constants |= {name.upper(): attention.push[name] for name in ("pages_per_sequence", "scale")}
    task = replace(
        product,
        pipeline=pipeline("decode_attention"),
        constants=constants,
        bindings={**product.bindings, **{n: attention.bindings[n] for n in ("pages", "result")}},
        groups=(layer.heads, 1, 1),
        label=product.label.replace("decode_fused", "decode_attention"),
    )
    fits = shared_bytes(task.pipeline, specialization(task, device)) <= device.shared_bytes
    return task if fits else None


def _matrix_kernel(layer: CacheLayer, device: Capabilities) -> tuple[str, dict[str, int]] | None:
    m, n, k = device.half_unit
    threads = _MATRIX_SUBGROUPS * device.subgroup
    if (
        not pipeline("attention_matrix").features <= device.features
        or layer.head_size > 128  # its sums would not fit in registers
        or any(size % 8 or 32 % size or layer.head_size % size for size in (n, k))
        or not m <= device.subgroup <= 4 * m
        or threads > device.threads
        or 128 * (layer.head_size + 8) + 228 * _MATRIX_SUBGROUPS * m > device.shared_bytes
    ):
        return None
    return "attention_matrix", {"THREADS": threads, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}


def _row_kernel(
    layer: CacheLayer, tokens: int, reach: Reach, device: Capabilities
) -> tuple[str, dict[str, int]]:
    lanes = 1 << (layer.head_size // 8 - 1).bit_length()
    shuffles = "subgroups" in device.features and lanes <= device.subgroup
    # Heads that share keys share a workgroup, unless that would leave processors idle.
    group = layer.heads // layer.kv_heads
    plenty = reach.split or tokens * layer.kv_heads >= 0.9 * device.units
    most = 1 if not plenty else 4 if tokens > 1 else 2
    heads = max(n for n in range(1, most + 1) if group % n == 0)
    threads = 64
    if shuffles and device.is_gpu:
        # With few workgroups, each takes up to 256 positions at once to cut the trips to memory.
        few = not plenty and tokens * layer.heads <= device.units
        wanted = 128 if tokens > 32 else 64 * lanes if few else 512
        threads = min(device.threads, max(wanted, 64))
    while shuffles and threads // device.subgroup * heads * (32 * lanes + 8) > device.shared_bytes:
        threads //= 2
    splits = 1
    if reach.split:
        splits = max(1, min(device.units * heads // (tokens * layer.heads), _MAX_SPLITS))
    constants = {"THREADS": threads, "HEAD_LANES": lanes, "HEADS": heads, "SPLITS": splits}
    return "attention_subgroup" if shuffles else "attention", constants
