"""Chooses the weights that stay in host memory, where kernels read them over the bus."""

from collections.abc import Sequence
from dataclasses import replace

from vkq.dispatch.footprint import device_bytes, expert_groups
from vkq.graph.graph import Graph
from vkq.graph.ops import Embed, ExpertMatmul, Matmul, Op

Group = Sequence[Embed | ExpertMatmul]  # ops that move together

# With so many weights for each token, the trip of one row over the bus is lost in a step's time.
_LARGE_MODEL = 2e10


def with_embedding_placed(graph: Graph, host: float) -> Graph:
    """A large model keeps an untied embedding in host memory, even if the device has room."""
    weights = sum(op.projection.rows * op.projection.columns for op in graph.body.find(Matmul))
    embeds = _untied(graph)
    if weights < _LARGE_MODEL or sum(device_bytes(op.table) for op in embeds) > host:
        return graph
    moves: dict[Op, Op] = {op: replace(op, on_host=True) for op in embeds}
    return graph.map_blocks(lambda block: block.edited(moves))


def offloaded(graph: Graph, wanted: float, host: float) -> Graph:
    """The graph that saves `wanted` bytes on the device, or as many as `host` bytes allow."""
    moves: dict[Op, Op] = {}
    chosen: dict[Op, Op] = {}
    moved = staging = saved = 0
    for group, size in _candidates(graph):
        moved += size
        if saved >= wanted or moved > host:
            break
        moves |= {op: replace(op, on_host=True) for op in group}
        if isinstance(group[0], ExpertMatmul):
            staging = max(staging, size)
        if moved - staging > saved:  # the first experts only make room for the staging buffer
            chosen, saved = dict(moves), moved - staging
    return graph.map_blocks(lambda block: block.edited(chosen))


def _candidates(graph: Graph) -> list[tuple[Group, int]]:
    """What may move, in order, with its bytes.

    Every byte of experts is read as often as any other, so the smallest go first: they need the
    least staging.
    """
    tables: list[tuple[Group, int]] = [([op], device_bytes(op.table)) for op in _untied(graph)]
    return [*tables, *sorted(expert_groups(graph), key=lambda pair: pair[1])]


def _untied(graph: Graph) -> list[Embed]:
    """A token reads one row of an embedding, but the head reads all of a tied one."""
    tied = {op.projection.matrix for op in graph.head.find(Matmul)}
    return [op for op in graph.body.find(Embed) if not op.on_host and op.table.matrix not in tied]
