"""Draws the mode of every block of a model."""

import re
from pathlib import Path

import numpy as np

from vkq.graph.graph import Graph
from vkq.graph.ops import Linear
from vkq.tools.plots.saving import save_figure
from vkq.weights.dense import DenseMatrix
from vkq.weights.layout import raw_of
from vkq.weights.modes import MODES
from vkq.weights.packed import BLOCK_ROWS, ceil_div
from vkq.weights.projection import Matrix
from vkq.weights.sq import SqMatrix

_NAMES = [*(mode.name for mode in MODES), "float", "SQ-format", "code table"]  # by id
_COLORS = (
    *("#d7191c", "#c51b8a", "#8c510a", "#d7191c", "#fdae61", "#abd9e9"),
    *("#2c7bb6", "#1a9850", "#542788", "#003c30", "#000000", "#bbbbbb", "#e6c700", "#35978f"),
)
_GAP = len(_NAMES)


def mode_maps(graph: Graph) -> dict[str, np.ndarray]:
    """For each kind of matrix, the mode ids of all layers side by side, with gaps between.

    Each layer gets the same room, although its matrix may be smaller than another's, or missing.
    """
    kinds: dict[str, dict[int, np.ndarray]] = {}
    for index, block in [(0, graph.embedding), *enumerate(graph.layers)]:
        for op in block.find(Linear):
            kind = re.sub(r"^.*\.\d+\.|\.weight", "", op.projection.name)
            kinds.setdefault(kind, {})[index] = _ids(op.projection.matrix)
    return {kind: _side_by_side(found, len(graph.layers)) for kind, found in kinds.items()}


def plot_modes(path: Path, graph: Graph, title: str) -> None:
    from matplotlib.colors import to_rgba_array
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    maps, layers = mode_maps(graph), len(graph.layers)
    palette = to_rgba_array([*_COLORS, "#ffffff"])
    figure = Figure(figsize=(12, 1 + 1.1 * len(maps)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(maps), squeeze=False, sharex=True)[:, 0]
    for axes, (kind, ids) in zip(panels, maps.items(), strict=True):
        extent = -0.5, layers - 0.5, len(ids) * BLOCK_ROWS, 0
        axes.imshow(palette[ids], aspect="auto", interpolation="nearest", extent=extent)
        axes.set_title(kind, loc="left", fontsize=10)
        axes.set_ylabel("Row")
    panels[-1].set(xlabel="Layer", xticks=range(0, layers, ceil_div(layers, 32)))
    used = sorted({int(i) for ids in maps.values() for i in np.unique(ids)} - {_GAP})
    figure.legend(
        handles=[Patch(color=_COLORS[i], label=_NAMES[i]) for i in used], loc="outside right upper"
    )
    save_figure(figure, path)


def _side_by_side(by_layer: dict[int, np.ndarray], layers: int) -> np.ndarray:
    rows, columns = np.max([ids.shape for ids in by_layer.values()], 0)
    whole = np.full((rows, layers, columns + 1), _GAP, np.uint8)
    for index, ids in by_layer.items():
        whole[: len(ids), index, : ids.shape[1]] = ids
    return whole.reshape(rows, -1)


def _ids(matrix: Matrix) -> np.ndarray:
    if (raw := raw_of(matrix)) and raw.format.code_planes:
        name = "code table"  # its mode is that of the table's values, and says nothing of its size
    elif isinstance(matrix, DenseMatrix):
        name = "float"
    elif isinstance(matrix, SqMatrix):
        name = "SQ-format"
    else:
        return matrix.modes
    grid = ceil_div(matrix.shape[0], BLOCK_ROWS), ceil_div(matrix.shape[1], matrix.width)
    return np.full(grid, _NAMES.index(name), np.uint8)
