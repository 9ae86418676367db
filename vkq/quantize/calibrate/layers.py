"""Fits stage after stage, and keeps each on disk so that an interrupted run can go on."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from vkq.checkpoints.packed_tensors import encode
from vkq.errors import InputError
from vkq.graph.ops import Graph
from vkq.quantize import cache
from vkq.quantize.calibrate.blocks import InputGroup, embed, projections_of, split
from vkq.quantize.calibrate.fitting import Recipe, fit_stage
from vkq.weights.projection import Projection


def quantize_layers(
    original: Graph,
    start: Graph,
    chunks: np.ndarray,
    recipes: Mapping[InputGroup, Recipe],
    folder: Path,
    report: Callable[[int, int], None],
) -> Graph:
    """`start`, which has the final embedding, with the original's blocks fitted to the recipes."""
    if not recipes:
        return start
    stages, streams_path = list(split(original)), folder / "streams.safetensors"

    def stage_path(index: int) -> Path:
        return folder / f"stage-{index}.safetensors"

    def load(index: int) -> list[Projection] | None:
        wanted = [p for r in stages[index].readers if r in recipes for p in projections_of(r)]
        return cache.load(stage_path(index), wanted)

    done, state = cache.read(streams_path) or (0, {})
    results = [load(index) for index in range(done)]
    if results and None not in results:
        streams = state.pop("streams").copy()  # Windows cannot replace a file that is mapped
    else:
        results, streams = [], np.stack([embed(original, chunks), embed(start, chunks)])
    state.clear()
    for index in range(len(results), len(stages)):
        report(index, len(stages))
        cache.write(stage_path(index), *encode(fit_stage(stages[index], streams, recipes)))
        cache.write(streams_path, index + 1, {"streams": streams})
        results.append(load(index))  # mapped, the system can page them out
    if None in results:
        raise InputError(f"something else changed {folder}: run the same command again")
    fitted = {projection.name: projection for result in results for projection in result or ()}
    return start.map_projections(lambda projection: fitted.get(projection.name, projection))
