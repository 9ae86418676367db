"""Fits layer after layer, and keeps each on disk so that an interrupted run can go on."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from vkq.checkpoints.packed_tensors import encode
from vkq.errors import InputError
from vkq.graph.graph import Graph, InputGroup
from vkq.graph.ops import Value
from vkq.graph.reference import Live
from vkq.quantize import cache
from vkq.quantize.calibrate.blocks import Stream, advanced, embed, projections_of, with_projections
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.first_tokens import with_first_tokens
from vkq.quantize.calibrate.fitting import Recipe, fit_layer
from vkq.quantize.calibrate.row_feedback import with_row_feedback
from vkq.weights.projection import Projection


def quantize_layers(
    device: Device,
    original: Graph,
    start: Graph,
    chunks: np.ndarray,
    recipes: Mapping[InputGroup, Recipe],
    fishers: Sequence[np.ndarray],
    folder: Path,
    report: Callable[[int, int], None],
) -> Graph:
    """Fits the original's layers to the recipes, and puts them in `start`, after its embedding.

    Given the Fisher information of their outputs, it also feeds errors across rows, and learns.
    """
    if not recipes:
        return start
    layers, streams_path = original.layers, folder / "streams.safetensors"

    def layer_path(index: int) -> Path:
        return folder / f"layer-{index}.safetensors"

    def load(index: int) -> list[Projection] | None:
        wanted = [p for g in layers[index].input_groups if g in recipes for p in projections_of(g)]
        return cache.load(layer_path(index), wanted)

    chunks, kinds = with_first_tokens(chunks)
    done, state = cache.read(streams_path) or (0, {})
    results = [load(index) for index in range(done)]
    if results and None not in results:
        streams = _unstacked(state, original.carried[done], kinds)
    else:
        results, streams = [], (embed(original, chunks, kinds), embed(start, chunks, kinds))
    state.clear()
    for index in range(len(results), len(layers)):
        report(index, len(layers))
        carried = original.carried[index + 1]
        inputs = [type(live)(live) for live in streams[1]] if fishers else []
        own = recipes
        if fishers:
            own = with_row_feedback(device, layers[index], streams[0], fishers[index], recipes)
        projections = fit_layer(device, layers[index], *streams, carried, own)
        if fishers and projections:
            from vkq.quantize.calibrate.learning import learn_layer
            from vkq.quantize.calibrate.torch_device import TorchDevice

            assert isinstance(device, TorchDevice)
            projections = learn_layer(
                device, layers[index], projections, inputs, streams[0], fishers[index]
            )
            layer = with_projections(layers[index], projections)
            streams[1][:] = advanced(device, layer, inputs, carried)
        cache.write(layer_path(index), *encode(projections))
        cache.write(streams_path, index + 1, _stacked(streams, carried))
        results.append(load(index))  # mapped, the system can page them out
    if None in results:
        raise InputError(f"something else changed {folder}: run the same command again")
    fitted = {projection.name: projection for result in results for projection in result or ()}
    return start.map_projections(lambda projection: fitted.get(projection.name, projection))


def _stacked(streams: Sequence[Stream], values: Sequence[Value]) -> dict[str, np.ndarray]:
    return {
        str(at): np.array([[live[value] for live in stream] for stream in streams])
        for at, value in enumerate(values)
    }


def _unstacked(
    stored: Mapping[str, np.ndarray], values: Sequence[Value], kinds: Sequence[type[Live]]
) -> tuple[Stream, Stream]:
    """Copies the streams out, since Windows cannot replace a file that is mapped."""
    floats, rounded = (
        [
            kind({value: stored[str(at)][side, chunk].copy() for at, value in enumerate(values)})
            for chunk, kind in enumerate(kinds)
        ]
        for side in (0, 1)
    )
    return floats, rounded
