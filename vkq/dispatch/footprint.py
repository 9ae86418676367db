"""The device memory that a model will take, worked out before any of it is loaded."""

from dataclasses import dataclass

from vkq.dispatch.steps import MAX_HEAD_ROWS, MAX_ROWS
from vkq.graph.graph import Graph
from vkq.graph.ops import Binary, Embed, ExpertMatmul, Linear, Rope
from vkq.graph.state import PAGE, CacheShape
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection, stored_bytes


@dataclass(frozen=True)
class Footprint:
    blocks: int  # the weights that --bits counts
    vocabulary: int  # the embedding and the head
    cache: int  # with recurrent state
    working: int  # activations and logits of the largest step
    staging: int  # for experts that come from host memory

    @property
    def weights(self) -> int:
        return self.blocks + self.vocabulary + self.staging

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


def footprint(graph: Graph, shape: CacheShape) -> Footprint:
    layers, slots = list(graph.block_projections()), shape.pages * PAGE
    hidden = graph.hidden.width
    widest = max((op.out.width for op in graph.bodies.find(Linear)), default=0)
    rope_tables = {op.rotary: 4 * op.head_size * shape.context for op in graph.bodies.find(Rope)}
    caches = PAGE * sum(
        shape.pages_of(c) * c.kv_heads * c.head_bytes(shape.bits) for c in graph.caches
    )
    # The widest activation, as floats and as bytes, and a few as wide as the residual. The gaps
    # between allocations add about half of that, and layers side by side nearly as much again.
    paired = any(op.function == "subtract" for op in graph.body.find(Binary))
    scratch = (2.2 if paired else 1.5) * min(slots, MAX_ROWS) * (5 * widest + 12 * hidden)
    on_host = _host_experts(graph)
    return Footprint(
        blocks=sum(device_bytes(projection) for projection, _ in layers) - sum(on_host),
        vocabulary=sum(map(device_bytes, device_tables(graph))),
        cache=caches + sum(rope_tables.values()) + state_bytes(graph, shape),
        working=int(scratch) + 4 * (MAX_ROWS * hidden + MAX_HEAD_ROWS * graph.vocabulary),
        staging=max(on_host, default=0),
    )


def state_bytes(graph: Graph, shape: CacheShape) -> int:
    return 4 * shape.state_slots * sum(state.size for state in graph.states)


def host_bytes(graph: Graph) -> int:
    """The weights that stay in host memory, which a footprint leaves out."""
    tables = sum(device_bytes(op.table) for op in graph.body.find(Embed) if op.on_host)
    return tables + sum(_host_experts(graph))


def expert_groups(graph: Graph) -> list[tuple[list[ExpertMatmul], int]]:
    """The experts' matmuls that may fuse into one, as gate and up do, and their bytes."""
    groups = ([op for op in g if isinstance(op, ExpertMatmul)] for g in graph.body.input_groups)
    return [(ops, sum(device_bytes(op.projection) for op in ops)) for ops in groups if ops]


def format_bytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 1 << 30 else f"{size / 2**20:.1f} MiB"


def device_tables(graph: Graph) -> list[Projection]:
    on_host = {op.table for op in graph.body.find(Embed) if op.on_host}
    return [table for table in graph.vocabulary_projections() if table not in on_host]


def device_bytes(projection: Projection) -> int:
    if isinstance(projection.matrix, DenseMatrix):  # converted on the way
        return (2 if projection.precision == "fp16" else 4) * projection.rows * projection.columns
    return stored_bytes([projection])


def _host_experts(graph: Graph) -> list[int]:
    return [size for group, size in expert_groups(graph) if group[0].on_host]
