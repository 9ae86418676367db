"""Turns an Attention into tasks."""

from vkq.backends.spirv.cache import KVBuffers
from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.limits import shared_bytes, specialization
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.registers import threads_with
from vkq.backends.spirv.tasks import Constants, bindings_of, push_of, spirv_task
from vkq.dispatch.constants import LOG2_E
from vkq.dispatch.steps import AttentionKey
from vkq.dispatch.tasks import Cost, Range, Task, scratch
from vkq.graph.ops import Attention
from vkq.weights.packed import ceil_div

# Past this many positions, splitting saves more than the combining dispatch costs.
SHORT_CONTEXT = 1024
_MAX_SPLITS = 32
_MATRIX_SUBGROUPS, _SPLIT_SUBGROUPS = 4, 8
# For one query head, its key and its value. Past this, so few workgroups are slower than a barrier.
_MAX_FUSED_WEIGHTS = 200_000
_FUSED_THREADS, _FUSED_REGISTERS = 512, 128
_ROOMY_THREADS = 384  # so few have the registers for four heads, and for the next positions
_ROW_REGISTERS, _HEAD_REGISTERS = 48, 36  # of a thread of the row kernels, and more for each head


def attention_tasks(
    op: Attention,
    query: Range,
    frame: SpirvFrame,
    cache: KVBuffers,
    pages: Range,
    sinks: Range | None = None,
    staged: Range | None = None,
) -> list[Task]:
    """The tasks of one attention.

    `query` has elements i and i + head_size / 2 side by side, as the cache has. With
    `staged`, each row takes its own key and value from there.
    """
    device, key, size = frame.caps, frame.attention, op.cache.head_size
    name, tiles = (
        (key.contiguous and _matrix_kernel(size, device))
        or (key.split_kv and _split_kernel(op, frame.tokens, key, device, cache.shape.bits))
        or _row_kernel(op, frame.tokens, key, device, cache.shape.bits)
    )
    constants: Constants = {**tiles, **cache.constants}
    constants |= {"QUERY_HEADS": op.heads, "WINDOW": min(op.window or 0, 1 << 30)}
    if op.cap:
        constants["CAP"] = LOG2_E * op.cap
    splits, out, shards = tiles.get("SPLITS", 1), frame[op.out], len(cache.shards)
    if name == "attention_matrix":
        token_tiles = ceil_div(frame.tokens, _MATRIX_SUBGROUPS * device.half_unit[0])
        groups = op.heads // shards, token_tiles, tiles.get("PARTS", 1)
    else:
        groups = splits, op.heads // shards // tiles["HEADS"], frame.tokens
    shares = scratch(4 * frame.tokens * op.heads * splits * (op.cache.head_size + 2))
    bindings = {"query": query, "step": frame.step, "pages": pages}
    if sinks:
        constants["SINKS"], bindings["sinks"] = True, sinks
    push = {"pages_per_sequence": cache.pages_per_sequence, "scale": LOG2_E * op.scale}
    if staged:
        constants["STAGED"], bindings["staged"] = True, staged
        push["staged_values_at"] = staged.size // 8
    cost = Cost(
        frame.tokens, 2 * op.out.width // shards, cache.shard_heads * cache.head_bytes, True
    )
    attend = [
        spirv_task(
            name,
            constants,
            bindings | {"cache": shard, "result": shares if splits > 1 else out},
            groups,
            push | cache.push(index),
            cost=cost,
        )
        for index, shard in enumerate(cache.shards)
    ]
    if splits == 1:
        return attend
    combine = spirv_task(
        "attention_combine",
        constants | {"THREADS": 64},
        {"shares": shares, "result": out},
        (ceil_div(op.out.width, 64), frame.tokens, 1),
    )
    return [*attend, combine]


def fuse_qkv_attention(tasks: list[Task], device: Capabilities) -> list[Task]:
    """For one token, runs each small q/k/v matmul and the attention after it as one task."""
    out: list[Task] = []
    for task in tasks:
        if out and (both := _fused(out[-1], task, device)):
            out[-1] = both
        else:
            out.append(task)
    return out


def _fused(matmul: Task, attention: Task, device: Capabilities) -> Task | None:
    if not matmul.kernel.startswith("decode_fused") or attention.kernel != "attention_subgroup":
        return None
    heads, kv_heads, size = (
        int(attention.constants[n]) for n in ("QUERY_HEADS", "KV_HEADS", "HEAD_SIZE")
    )
    own, pairs = matmul.constants, 3 * size // 2
    most = threads_with(_FUSED_REGISTERS, device.family, min(device.threads, _FUSED_THREADS))
    if (
        not device.is_gpu  # where a barrier costs little, and repeated work much
        or "sinks" in attention.arguments  # the fused kernel has no binding to spare
        or "SUBGROUP" in attention.constants  # a wider one than the matmul has the registers for
        or matmul.cost.rows > 1
        or matmul.arguments["rows"] != (heads + 2 * kv_heads) * size
        or matmul.arguments.get("cache") != attention.arguments["cache"]
        or 2 * pairs * own["COLUMNS"] > _MAX_FUSED_WEIGHTS
        or pairs % device.subgroup
        or pairs > most
        or device.family.registers < _FUSED_REGISTERS
    ):
        return None
    blocks = ceil_div(int(own["COLUMNS"]), int(own["WIDTH"]))
    slices = ceil_div(blocks, ceil_div(blocks, most // pairs))
    constants = {**own, "THREADS": pairs * slices, "PAIRS": pairs}
    narrow = own["MAX_PLANES"] * own["WIDTH"] <= 256 and not device.family.has_few_registers
    constants["AHEAD"] = 2 if blocks > slices and narrow else 1
    shared = attention.constants.keys() & {"HEAD_LANES", "WINDOW", "CAP"}
    constants |= {name: attention.constants[name] for name in shared}
    constants |= {
        name.upper(): attention.arguments[name] for name in ("pages_per_sequence", "scale")
    }
    task = spirv_task(
        matmul.kernel.replace("decode_fused", "decode_attention"),
        constants,
        bindings_of(matmul) | {name: attention.arguments[name] for name in ("pages", "result")},
        (heads, 1, 1),
        push_of(matmul),
        matmul.label.replace("decode_fused", "decode_attention"),
        matmul.cost,
    )
    fits = shared_bytes(pipeline(task.kernel), specialization(task, device)) <= device.shared_bytes
    return task if fits else None


def _matrix_kernel(head_size: int, device: Capabilities) -> tuple[str, dict[str, int]] | None:
    m, n, k = device.half_unit
    threads, parts = _MATRIX_SUBGROUPS * device.subgroup, ceil_div(head_size, 128)
    if (
        not pipeline("attention_matrix").features <= device.features
        or head_size > 256  # its queries would not fit in registers
        or device.family.has_few_registers
        or head_size % (parts * n)
        or any(size % 8 or 32 % size or head_size % size for size in (n, k))
        or not m <= device.subgroup <= 4 * m
        or threads > device.threads
        or 128 * (head_size + 8) + 228 * _MATRIX_SUBGROUPS * m > device.shared_bytes
    ):
        return None
    tiles = {"THREADS": threads, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    return "attention_matrix", tiles | ({"PARTS": parts} if parts > 1 else {})


def _split_kernel(
    op: Attention, tokens: int, key: AttentionKey, device: Capabilities, bits: int
) -> tuple[str, dict[str, int]] | None:
    size, (m, n, k) = op.cache.head_size, device.half_unit
    module = pipeline("attention_split")
    if (
        (key.distinct_sequences and bits == 16)  # then the row kernel keeps up with the memory
        or not module.features <= device.features
        or device.family.has_few_registers
        or not 32 <= size <= 128
        or size % 16
        or not {m, n, k} <= {8, 16}
        or not m <= device.subgroup <= 2 * m
    ):
        return None
    group = op.heads // op.cache.kv_heads
    heads = max(count for count in range(1, m + 1) if group % count == 0)
    tile = 1 if key.distinct_sequences else min(m // heads, tokens)
    workgroups = op.heads // heads * ceil_div(tokens, tile)
    # Shared memory holds the queries, a staged key and value, and each subgroup's span and softmax.
    line = 2 * size + 16
    room = (device.shared_bytes - (m + 2) * line) // (16 * line + 56 * m)
    subgroups = min(_SPLIT_SUBGROUPS, room, device.threads // device.subgroup)
    tiles = {"THREADS": subgroups * device.subgroup, "UNIT_M": m, "UNIT_N": n, "UNIT_K": k}
    splits = max(1, min(device.units // workgroups, _MAX_SPLITS))
    return "attention_split", tiles | {"HEADS": heads, "TILE": tile, "SPLITS": splits}


def _row_kernel(
    op: Attention, tokens: int, key: AttentionKey, device: Capabilities, bits: int
) -> tuple[str, dict[str, int]]:
    lanes = 1 << (op.cache.head_size // 8 - 1).bit_length()
    family, subgroup = device.family, device.subgroup
    if subgroup < lanes <= device.widest_subgroup:
        family, subgroup = family.in_subgroups_of(lanes), lanes
    shuffles = "subgroups" in device.features and lanes <= subgroup
    # Heads that share keys share a workgroup, unless that would leave processors idle.
    group = op.heads // op.cache.kv_heads
    plenty = key.split_kv or tokens * op.cache.kv_heads >= 0.9 * device.units
    # More heads share the work of widening bytes.
    most = 1 if not plenty else 4 if tokens > 1 or bits == 8 else 2
    most = max(1, min(most, (family.registers - _ROW_REGISTERS) // _HEAD_REGISTERS))
    heads = max(n for n in range(1, most + 1) if group % n == 0)
    threads = 64
    ahead = key.split_kv and shuffles and device.is_gpu and not family.has_few_registers
    if shuffles and device.is_gpu:
        # With few workgroups, each takes up to 256 positions at once to cut the trips to memory.
        few = not plenty and tokens * op.heads <= device.units
        wanted = 128 if tokens > 32 else 64 * lanes if few else 512
        needed = _ROW_REGISTERS + _HEAD_REGISTERS * heads
        if ahead and heads > 2:
            wanted = _ROOMY_THREADS
        threads = threads_with(needed, family, min(device.threads, max(wanted, 64)))
    while shuffles and threads // subgroup * heads * (32 * lanes + 8) > device.shared_bytes:
        threads = 1 << (threads - 1).bit_length() - 1
    splits = 1
    if key.split_kv:
        splits = max(1, min(device.units * heads // (tokens * op.heads), _MAX_SPLITS))
    constants = {"THREADS": threads, "HEAD_LANES": lanes, "HEADS": heads, "SPLITS": splits}
    constants |= {"AHEAD": True} if ahead else {}
    if shuffles and subgroup != device.subgroup:
        constants["SUBGROUP"] = subgroup
    return "attention_subgroup" if shuffles else "attention", constants
