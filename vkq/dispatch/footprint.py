"""The device memory that a model will take, worked out before any of it is loaded."""

import math
from dataclasses import dataclass, replace

from vkq.dispatch.steps import MAX_HEAD_ROWS, MAX_ROWS
from vkq.errors import DeviceMemoryError
from vkq.graph.graph import Graph
from vkq.graph.ops import Attention, Rope
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection, stored_bytes

_MIN_BITS = 1.25  # one plane, and a scale for each 64 weights
_QUANTIZED_HEAD_BITS = 8.25


@dataclass(frozen=True)
class Footprint:
    blocks: int  # the weights that --bits counts
    vocabulary: int  # the embedding and the head
    cache: int
    working: int  # activations and logits of the largest step

    @property
    def total(self) -> int:
        return self.blocks + self.vocabulary + self.cache + self.working


def footprint(graph: Graph, shape: CacheShape) -> Footprint:
    layers, slots = list(graph.block_projections()), shape.pages * PAGE
    hidden = graph.hidden.width
    widest = max((projection.rows for projection, _ in layers), default=0)
    rope_tables = {op.rotary: 8 * op.pairs * shape.context for op in graph.body.find(Rope)}
    per_slot = sum(cache.kv_heads * cache.head_bytes(shape.bits) for cache in graph.caches)
    # The widest activation, as floats and as bytes, and a few as wide as the residual. The gaps
    # between allocations add about half of that, and layers side by side nearly as much again.
    paired = any(len(block.find(Attention)) > 1 for block in graph.layers)
    scratch = (2.2 if paired else 1.5) * min(slots, MAX_ROWS) * (5 * widest + 12 * hidden)
    return Footprint(
        blocks=sum(_device_bytes(projection) for projection, _ in layers),
        vocabulary=sum(map(_device_bytes, graph.vocabulary_projections())),
        cache=slots * per_slot + sum(rope_tables.values()),
        working=int(scratch) + 4 * (MAX_ROWS * hidden + MAX_HEAD_ROWS * graph.vocabulary),
    )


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


def _device_bytes(projection: Projection) -> int:
    if isinstance(projection.matrix, DenseMatrix):  # converted on the way
        return (2 if projection.precision == "fp16" else 4) * projection.rows * projection.columns
    return stored_bytes([projection])


def _cure(graph: Graph, shape: CacheShape, free: int) -> str:
    cures = []
    if context := _longest_context(graph, shape, free):
        cures.append(f"--context {context}")
    if footprint(graph, replace(shape, bits=8)).total <= free:
        cures.append("--kv-bits 8")
    if bits := _most_bits(graph, shape, free):
        cures.append(f"--bits {bits:g}")
    for context in 2048, 512, PAGE:  # if no one change will do, two may
        if not cures and (bits := _most_bits(graph, _shortened(shape, context), free)):
            cures.append(f"--bits {bits:g} with --context {context}")
    if not cures:
        return "no --bits or --context would fit, so use a smaller model, or --backend numpy"
    return f"{' or '.join(cures)} would fit"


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


def _most_bits(graph: Graph, shape: CacheShape, free: int) -> float:
    """The largest budget that fits, to a quarter of a bit, or 0 if none does."""
    need = footprint(graph, shape)
    weights = sum(projection.rows * inputs for projection, inputs in graph.block_projections())
    vocabulary = sum(
        min(_device_bytes(p), p.rows * p.columns * _QUANTIZED_HEAD_BITS / 8)
        for p in graph.vocabulary_projections()
    )
    room = free - need.cache - need.working - vocabulary
    bits = min(math.floor(4 * 8 * room / max(weights, 1)) / 4, 8.5)
    return bits if bits >= _MIN_BITS else 0
