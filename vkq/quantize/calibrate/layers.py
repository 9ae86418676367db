"""Fits layer after layer, and keeps each on disk so that an interrupted run can go on."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from vkq.checkpoints.packed_tensors import encode
from vkq.errors import InputError
from vkq.graph.graph import Graph, InputGroup
from vkq.quantize import cache
from vkq.quantize.calibrate.blocks import embed, projections_of
from vkq.quantize.calibrate.fitting import Recipe, fit_layer
from vkq.weights.projection import Projection


def quantize_layers(
    original: Graph,
    start: Graph,
    chunks: np.ndarray,
    recipes: Mapping[InputGroup, Recipe],
    folder: Path,
    report: Callable[[int, int], None],
) -> Graph:
    """Fits the original's layers to the recipes, and puts them in `start`, after its embedding."""
    if not recipes:
        return start
    layers, streams_path = original.layers, folder / "streams.safetensors"

    def layer_path(index: int) -> Path:
        return folder / f"layer-{index}.safetensors"

    def load(index: int) -> list[Projection] | None:
        wanted = [p for g in layers[index].input_groups if g in recipes for p in projections_of(g)]
        return cache.load(layer_path(index), wanted)

    done, state = cache.read(streams_path) or (0, {})
    results = [load(index) for index in range(done)]
    if results and None not in results:
        streams = state.pop("streams").copy()  # Windows cannot replace a file that is mapped
    else:
        results, streams = [], np.stack([embed(original, chunks), embed(start, chunks)])
    state.clear()
    for index in range(len(results), len(layers)):
        report(index, len(layers))
        cache.write(layer_path(index), *encode(fit_layer(layers[index], streams, recipes)))
        cache.write(streams_path, index + 1, {"streams": streams})
        results.append(load(index))  # mapped, the system can page them out
    if None in results:
        raise InputError(f"something else changed {folder}: run the same command again")
    fitted = {projection.name: projection for result in results for projection in result or ()}
    return start.map_projections(lambda projection: fitted.get(projection.name, projection))
