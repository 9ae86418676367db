"""Fits a model into a device's memory and the host's, or says what would fit."""

import logging
import math
from dataclasses import dataclass, replace

from vkq.dispatch.footprint import (
    device_bytes,
    device_tables,
    expert_groups,
    footprint,
    format_bytes,
    host_bytes,
    state_bytes,
)
from vkq.dispatch.offload import offloaded, with_embedding_placed
from vkq.errors import DeviceMemoryError
from vkq.graph.graph import Graph
from vkq.graph.state import PAGE, CacheShape

# Off-loading would fill the device to the brim, so it leaves this fraction of the free memory for
# what a footprint misses: compiled kernels, recorded steps, and the rounding of allocations.
_HEADROOM = 32
_QUANTIZED_HEAD_BITS = 8.25
_USEFUL_CONTEXT = 2048
# Rounding with no calibration ruins a model below 4 bits, and adds to a low-bit file's error.
_LEAST_ROUNDED_BITS, _LEAST_BITS_TO_ROUND = 4.5, 6
_LEAST_FILE_BITS = 3
# About the bits of each weight in a whole GGUF file.
_FILE_TYPES = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q4_K_M": 4.9, "Q3_K_M": 4.0}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FreeMemory:
    device: int
    host: float | None = None  # None if the device shares the host's, and infinite if unknown


def place(graph: Graph, shape: CacheShape, free: FreeMemory, device: str) -> Graph:
    """The graph with as many weights in host memory as it takes to fit the device."""
    if free.host is None:
        room, host = max(free.device - host_bytes(graph), 0), 0.0
    else:
        graph = with_embedding_placed(graph, free.host - host_bytes(graph))
        room, host = free.device, max(free.host - host_bytes(graph), 0)
    need = footprint(graph, shape)
    if need.total <= room:
        return graph
    placed = offloaded(graph, need.total - room + room // _HEADROOM, host)
    left = footprint(placed, shape).total
    if left <= room:
        _log.warning(
            "this model needs about %s, but %s has %s free: keeping %s in host memory, "
            "and %s on the device",
            *(format_bytes(need.total), device, format_bytes(room)),
            *(_moved(graph, placed), format_bytes(left)),
        )
        return placed
    state = state_bytes(graph, shape)
    parts = f"weights {format_bytes(need.weights)}, KV cache {format_bytes(need.cache - state)}"
    if state:
        parts += f", recurrent state {format_bytes(state)}"
    facts = f"this model needs about {format_bytes(need.total)} ({parts})"
    if left < need.total:
        facts += f", or {format_bytes(left)} with {_moved(graph, placed)} in host memory"
    facts += f", but {device} has {format_bytes(room)} free"
    least = footprint(offloaded(graph, math.inf, math.inf), shape).total
    if free.host is not None and least < left:
        facts += f", and can pin only {format_bytes(int(free.host))} of host memory"
    cures = _cures(graph, placed, shape, room, host)
    if free.host is not None and least <= room:
        enough = host_bytes(offloaded(graph, need.total - room, math.inf))
        cures.insert(0, f"room to pin {format_bytes(enough)}")
    cure = (
        f"{', or '.join(cures)} would fit" if cures else "use a smaller model, or --backend numpy"
    )
    raise DeviceMemoryError(f"{facts}: {cure}")


def _moved(graph: Graph, placed: Graph) -> str:
    groups = expert_groups(placed)
    experts = sum(size for group, size in groups if group[0].on_host)
    tables, parts = host_bytes(placed) - host_bytes(graph) - experts, []
    if tables:
        parts.append(f"the embedding ({format_bytes(tables)})")
    if experts:
        share = experts / sum(size for _, size in groups)
        parts.append(f"{share:.0%} of the experts ({format_bytes(experts)})")
    return " and ".join(parts)


def _cures(graph: Graph, placed: Graph, shape: CacheShape, free: int, host: float) -> list[str]:
    """The changes that would fit and leave the model usable, mildest first.

    `placed` has as much in host memory as can be.
    """
    cures, narrow = [], replace(shape, bits=8)
    if context := _longest_context(placed, shape, free):
        cures.append(f"--context {context}")
    if footprint(placed, narrow).total <= free:
        cures.append("--kv-bits 8")
    elif context < _USEFUL_CONTEXT and (longer := _longest_context(placed, narrow, free)) > context:
        cures.append(f"--kv-bits 8 with --context {longer}")
    smaller = _smaller_weights(graph, shape, free, host)
    if not smaller and context < _USEFUL_CONTEXT:  # if no one change will do, two may
        smaller = _smaller_weights(graph, _shortened(shape, _USEFUL_CONTEXT), free, host)
        smaller = [f"{cure} with --context {_USEFUL_CONTEXT}" for cure in smaller]
    return cures + smaller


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


def _smaller_weights(graph: Graph, shape: CacheShape, free: int, host: float) -> list[str]:
    """The ways to shrink the weights until they fit beside this cache.

    Two things bound them. What cannot move must fit the device. And all must fit the device and
    the host together, with a staging buffer, and a gap of up to that size on the host.
    """
    lean = offloaded(graph, math.inf, math.inf) if host else graph
    need, least, cures = footprint(graph, shape), footprint(lean, shape), []
    room = free - need.cache - need.working
    in_blocks = max(sum(p.rows * inputs for p, inputs in graph.block_projections()), 1)
    in_tables = sum(p.rows * p.columns for p in device_tables(graph))

    head, lean_head = _quantized_tables(graph), _quantized_tables(lean)
    by_device = (room - lean_head) / max(least.blocks + least.staging, 1)
    by_both = (room + host - head) / max(need.blocks + 2 * least.staging, 1)
    for_blocks = max(room - head, need.blocks * min(by_device, by_both))
    budget = min(math.floor(4 * 8 * for_blocks / in_blocks) / 4, 8.5)  # to a quarter of a bit
    if budget >= _LEAST_ROUNDED_BITS and 8 * need.blocks / in_blocks >= _LEAST_BITS_TO_ROUND:
        cures.append(f"--bits {budget:g}")

    by_device, by_both = room / least.weights, (room + host) / (need.weights + 2 * least.staging)
    size = max(room, int(need.weights * min(by_device, by_both)))
    file_bits = 8 * size / (in_blocks + in_tables)
    if file_bits >= _LEAST_FILE_BITS:
        names = (f", such as its {name}" for name, bits in _FILE_TYPES.items() if bits <= file_bits)
        cures.append(f"a smaller file of this model (up to {format_bytes(size)}{next(names, '')})")
    return cures


def _quantized_tables(graph: Graph) -> float:
    """The device's bytes of embedding and head, after --bits."""
    tables = device_tables(graph)
    return sum(min(device_bytes(p), p.rows * p.columns * _QUANTIZED_HEAD_BITS / 8) for p in tables)
