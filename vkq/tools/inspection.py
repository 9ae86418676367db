"""The facts that `vkq inspect` shows."""

import os
from typing import Any

from vkq.graph.graph import Graph
from vkq.graph.ops import Attention, Embed
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.options import Progress, QuantizeOptions
from vkq.quantize.summary import describe, describe_formats, describe_matrices
from vkq.weights.deferred import DeferredMatrix


def inspect_model(
    model: str | os.PathLike[str], options: QuantizeOptions, progress: Progress | None = None
) -> tuple[dict[str, Any], Graph]:
    """A model's facts and its graph. Sizes are as vkq holds the matrices, not as the file does."""
    checkpoint = open_checkpoint(model)
    graph = options.quantize(
        build_graph(checkpoint), checkpoint.fingerprint, progress, checkpoint.origin
    )
    hidden, layers = graph.hidden.width, graph.body.find(Attention)
    tables = {op.table: op.out.width for op in graph.body.find(Embed)}
    head = [(p, hidden) for p in graph.vocabulary_projections() if p not in tables]
    everything = [*tables.items(), *graph.block_projections(), *head]
    matrices = []
    for projection, inputs in everything:
        if isinstance(projection.matrix, DeferredMatrix):
            projection.matrix.first_row()  # scans the scales, which a load leaves to the device
        bits, modes = describe_matrices([(projection, inputs)])
        shape = [projection.rows, inputs]
        matrices.append(
            {"name": projection.name, "shape": shape, "bits_per_weight": bits, "modes": modes}
        )
    bits, modes = describe(graph)
    facts = {
        "architecture": checkpoint.config.text("model_type"),
        "layers": len(graph.layers),
        "hidden_size": hidden,
        "heads": layers[0].heads if layers else 0,
        "kv_heads": layers[0].cache.kv_heads if layers else 0,
        "vocabulary": graph.vocabulary,
        "max_context": graph.max_context,
        "weights": sum(projection.rows * inputs for projection, inputs in everything),
        "bytes": sum(projection.matrix.nbytes for projection, _ in everything),
        "bits_per_weight": bits,
        "modes": modes,
        **describe_formats(graph),
        "matrices": matrices,
    }
    return facts, graph
