"""Runs a graph's blocks on whole chunks of text, which need no KV cache."""

import numpy as np

from vkq.errors import ModelError
from vkq.graph import reference
from vkq.graph.graph import Block, Graph, InputGroup
from vkq.graph.ops import Binary, Linear, Value
from vkq.graph.reference import Context, Live
from vkq.weights.float_cache import FloatCache
from vkq.weights.projection import Projection

_MAX_ENERGY = 16  # of a token, in median energies


def projections_of(group: InputGroup) -> list[Projection]:
    return [op.projection for op in group]


def input_of(group: InputGroup) -> Value:
    return group[0].inputs[0]


def chunk_context(length: int, float_bytes: int = 1 << 62) -> Context:
    """A context for one block. It keeps a float copy of each matrix that it meets."""
    return Context(np.empty(0, np.int32), np.arange(length), FloatCache(float_bytes))


def embed(graph: Graph, chunks: np.ndarray) -> np.ndarray:
    """Token ids [chunks, length] to the residual stream [chunks, length, width]."""
    positions = np.tile(np.arange(chunks.shape[1]), len(chunks))
    rows = reference.run(graph.embedding, Context(chunks.ravel(), positions, FloatCache(0)))
    return rows.reshape(*chunks.shape, -1)


def residual_of(block: Block, op: Linear) -> Value | None:
    """The earlier value that the matmul's output is added to, if that is its only use."""
    match block.readers[op.out]:
        case [Binary(inputs=(a, b), function="add")] if a.width == b.width:
            residual = a if b is op.out else b
            writer = block.writers.get(residual)
            if writer is None or block.ops.index(writer) < block.ops.index(op):
                return residual
    return None


def token_gains(block: Block, group: InputGroup, live: Live) -> np.ndarray:
    """A weight for each token, as [tokens, 1], which is at most 1.

    A few tokens hold huge activations, and would drown the rest.
    """
    inputs = live[input_of(group)]
    sums = [live[x] + live[op.out] for op in group if (x := residual_of(block, op))]
    gains = np.ones(len(inputs), np.float32)
    for rows in (inputs, *sums):
        energy = np.einsum("ij,ij->i", rows, rows)
        if not np.isfinite(energy).all():
            raise ModelError(
                f"activations overflow at {group[0].projection.name}: get an undamaged checkpoint"
            )
        if limit := _MAX_ENERGY * np.median(energy):
            gains = np.minimum(gains, np.sqrt(limit / np.maximum(energy, limit)))
    return gains[:, None]
