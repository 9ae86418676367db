"""Runs a graph's blocks on whole chunks of text, which need no KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vkq.arrays import Array, library, to_numpy
from vkq.errors import ModelError
from vkq.graph import reference
from vkq.graph.functions import nan_unless_finite
from vkq.graph.graph import Block, Graph, InputGroup
from vkq.graph.ops import Binary, Linear, Value
from vkq.graph.reference import Context, Live
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.first_tokens import GAIN, FirstTokens, context_for
from vkq.weights.float_cache import FloatCache, cache_cap
from vkq.weights.projection import Projection

# For each chunk, the values that pass from one block to later ones. Between layers they are on
# the host.
Stream = list[Live]

_MAX_ENERGY = 16  # of a token, in median energies


def projections_of(group: InputGroup) -> list[Projection]:
    return [op.projection for op in group]


def width_of(group: InputGroup) -> int:
    return group[0].input_width


def input_of(group: InputGroup) -> Value:
    return group[0].inputs[0]


def with_projections(block: Block, projections: Sequence[Projection]) -> Block:
    """The block with these in place of the projections of the same names."""
    new = {projection.name: projection for projection in projections}
    ops = (op for op in block.find(Linear) if op.projection.name in new)
    return block.edited({op: replace(op, projection=new[op.projection.name]) for op in ops})


def embed(graph: Graph, chunks: np.ndarray, kinds: Sequence[type[Live]] = ()) -> Stream:
    weights, positions = FloatCache(cache_cap()), np.arange(chunks.shape[1])
    stream = [kind() for kind in kinds] or [{} for _ in chunks]
    for chunk, live in zip(chunks, stream, strict=True):
        context = context_for(live, Context(chunk, positions, weights))
        found = reference.trace(graph.embedding, context, {})
        live |= {value: found[value] for value in graph.carried[0]}
    return stream


def inputs_on(device: Device, block: Block, live: Live) -> Live:
    return {value: device.put(x) for value, x in live.items() if value in block.readers}


def advanced(device: Device, block: Block, stream: Stream, carried: Sequence[Value]) -> Stream:
    """The stream after the block, which is these values."""
    context, after = device.context(length_of(stream)), []
    for live in stream:
        found = reference.trace(block, context_for(live, context), inputs_on(device, block, live))
        after.append(type(live)({v: live[v] if v in live else to_numpy(found[v]) for v in carried}))
    return after


def length_of(stream: Stream) -> int:
    return len(next(iter(stream[0].values())))


def residual_of(block: Block, op: Linear) -> Value | None:
    """The earlier value that the matmul's output is added to, if that is its only use."""
    match block.readers[op.out]:
        case [Binary(inputs=(a, b), function="add")] if a.width == b.width:
            residual = a if b is op.out else b
            writer = block.writers.get(residual)
            if writer is None or block.ops.index(writer) < block.ops.index(op):
                return residual
    return None


def token_gains(block: Block, group: InputGroup, stream: Stream) -> list[np.ndarray]:
    """Each chunk's `gains_of` the group's input, and of the sums that its outputs go into."""
    terms = [(x, op.out) for op in group if (x := residual_of(block, op))]
    found = [stream_gains(stream, *values) for values in [(input_of(group),), *terms]]
    if np.isnan(gains := np.min(found, 0)).any():
        raise ModelError(
            f"activations overflow at {group[0].projection.name}: get an undamaged checkpoint"
        )
    return list(gains)


def stream_gains(stream: Stream, first: Value, *added: Value) -> list[np.ndarray]:
    """Each chunk's `gains_of` the sum of these values. First tokens are judged by ordinary ones."""

    def rows(live: Live) -> Array:
        return sum((live[value] for value in added), live[first])

    return [
        gains_of(rows(live), rows(stream[1])) * GAIN
        if isinstance(live, FirstTokens)
        else gains_of(rows(live))
        for live in stream
    ]


def gains_of(rows: Array, ordinary: Array = None) -> np.ndarray:
    """A weight for each token, as [tokens, 1], which is at most 1, or NaN after an overflow.

    A few tokens hold huge activations, and would drown the rest.
    """
    energy = to_numpy(energies(rows))[:, None]
    limit = _MAX_ENERGY * np.median(energy if ordinary is None else to_numpy(energies(ordinary)))
    gains = np.sqrt(limit / np.maximum(energy, limit)) if limit else np.ones_like(energy)
    return nan_unless_finite(gains, energy)


def energies(rows: Array) -> Array:
    return library(rows).einsum("ij,ij->i", rows, rows)
