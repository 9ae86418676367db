"""The device memory that a model will take, worked out before any of it is loaded."""

import math
from dataclasses import dataclass, replace

from vkq.dispatch.steps import MAX_HEAD_ROWS, MAX_ROWS
from vkq.errors import DeviceMemoryError
from vkq.graph.graph import Graph
from vkq.graph.ops import Binary, Embed, Linear, Rope
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection, stored_bytes

_QUANTIZED_HEAD_BITS = 8.25
_USEFUL_CONTEXT = 2048
# Rounding with no calibration ruins a model below 4 bits, and adds to a low-bit file's error.
_LEAST_ROUNDED_BITS, _LEAST_BITS_TO_ROUND = 4.5, 6
_LEAST_FILE_BITS = 3
# About the bits of each weight in a whole GGUF file.
_FILE_TYPES = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q4_K_M": 4.9, "Q3_K_M": 4.0}


@dataclass(frozen=True)
class Footprint:
    blocks: int  # the weights that --bits counts
    vocabulary: int  # the embedding and the head
    cache: int  # with recurrent state
    working: int  # activations and logits of the largest step

    @property
    def total(self) -> int:
        return self.blocks + self.vocabulary + self.cache + self.working


def footprint(graph: Graph, shape: CacheShape) -> Footprint:
    layers, slots = list(graph.block_projections()), shape.pages * PAGE
    hidden = graph.hidden.width
    widest = max((op.out.width for op in graph.body.find(Linear)), default=0)
    rope_tables = {op.rotary: 4 * op.head_size * shape.context for op in graph.body.find(Rope)}
    caches = PAGE * sum(
        shape.pages_of(c) * c.kv_heads * c.head_bytes(shape.bits) for c in graph.caches
    )
    # The widest activation, as floats and as bytes, and a few as wide as the residual. The gaps
    # between allocations add about half of that, and layers side by side nearly as much again.
    paired = any(op.function == "subtract" for op in graph.body.find(Binary))
    scratch = (2.2 if paired else 1.5) * min(slots, MAX_ROWS) * (5 * widest + 12 * hidden)
    return Footprint(
        blocks=sum(_device_bytes(projection) for projection, _ in layers),
        vocabulary=sum(map(_device_bytes, _device_tables(graph))),
        cache=caches + sum(rope_tables.values()) + state_bytes(graph, shape),
        working=int(scratch) + 4 * (MAX_ROWS * hidden + MAX_HEAD_ROWS * graph.vocabulary),
    )


def state_bytes(graph: Graph, shape: CacheShape) -> int:
    return 4 * shape.state_slots * sum(state.size for state in graph.states)


def host_bytes(graph: Graph) -> int:
    """The tables that stay in host memory, which a footprint leaves out."""
    return sum(_device_bytes(op.table) for op in graph.body.find(Embed) if op.on_host)


def require_room(graph: Graph, shape: CacheShape, free: int, device: str) -> None:
    need = footprint(graph, shape)
    if need.total > free:
        raise DeviceMemoryError(
            f"this model needs about {format_bytes(need.total)} (weights "
            f"{format_bytes(need.blocks + need.vocabulary)}, KV cache {format_bytes(need.cache)}), "
            f"but {device} has {format_bytes(free)} free: {_cure(graph, shape, free)}"
        )


def format_bytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 1 << 30 else f"{size / 2**20:.1f} MiB"


def _device_tables(graph: Graph) -> list[Projection]:
    on_host = {op.table for op in graph.body.find(Embed) if op.on_host}
    return [table for table in graph.vocabulary_projections() if table not in on_host]


def _device_bytes(projection: Projection) -> int:
    if isinstance(projection.matrix, DenseMatrix):  # converted on the way
        return (2 if projection.precision == "fp16" else 4) * projection.rows * projection.columns
    return stored_bytes([projection])


def _cure(graph: Graph, shape: CacheShape, free: int) -> str:
    """The changes that would fit and leave the model usable, mildest first."""
    cures, narrow = [], replace(shape, bits=8)
    if context := _longest_context(graph, shape, free):
        cures.append(f"--context {context}")
    if footprint(graph, narrow).total <= free:
        cures.append("--kv-bits 8")
    elif context < _USEFUL_CONTEXT and (longer := _longest_context(graph, narrow, free)) > context:
        cures.append(f"--kv-bits 8 with --context {longer}")
    smaller = _smaller_weights(graph, shape, free)
    if not smaller and context < _USEFUL_CONTEXT:  # if no one change will do, two may
        smaller = _smaller_weights(graph, _shortened(shape, _USEFUL_CONTEXT), free)
        smaller = [f"{cure} with --context {_USEFUL_CONTEXT}" for cure in smaller]
    if not cures + smaller:
        return "use a smaller model, or --backend numpy"
    return f"{', or '.join(cures + smaller)} would fit"


def _shortened(shape: CacheShape, context: int) -> CacheShape:
    context = min(context, shape.context)
    pages = min(shape.pages, shape.sequences * math.ceil(context / PAGE))
    return replace(shape, context=context, pages=pages)


def _longest_context(graph: Graph, shape: CacheShape, free: int) -> int:
    fits, too_many = 0, shape.pages_per_sequence  # in pages
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        if footprint(graph, _shortened(shape, middle * PAGE)).total <= free:
            fits = middle
        else:
            too_many = middle
    return fits * PAGE


def _smaller_weights(graph: Graph, shape: CacheShape, free: int) -> list[str]:
    """The ways to shrink the weights until they fit beside this cache."""
    need, cures = footprint(graph, shape), []
    room = free - need.cache - need.working
    in_blocks = max(sum(p.rows * inputs for p, inputs in graph.block_projections()), 1)
    tables = {p: p.rows * p.columns for p in _device_tables(graph)}

    head = sum(min(_device_bytes(p), n * _QUANTIZED_HEAD_BITS / 8) for p, n in tables.items())
    budget = min(math.floor(4 * 8 * (room - head) / in_blocks) / 4, 8.5)  # to a quarter of a bit
    if budget >= _LEAST_ROUNDED_BITS and 8 * need.blocks / in_blocks >= _LEAST_BITS_TO_ROUND:
        cures.append(f"--bits {budget:g}")

    file_bits = 8 * room / (in_blocks + sum(tables.values()))
    if file_bits >= _LEAST_FILE_BITS:
        names = (f", such as its {name}" for name, bits in _FILE_TYPES.items() if bits <= file_bits)
        cures.append(f"a smaller file of this model (up to {format_bytes(room)}{next(names, '')})")
    return cures
