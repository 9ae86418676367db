"""Sorts each MLP's hidden units by how much their errors matter.

A block has one mode. As trained, every block holds much the same mix of units, so all get much the
same bits. Once the units are sorted, the budget can tell the blocks apart.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from vkq import arrays
from vkq.arrays import to_numpy
from vkq.graph.graph import Graph, InputGroup
from vkq.quantize.calibrate.blocks import energies, projections_of, with_projections
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.statistics import Observed
from vkq.quantize.error_estimate import has_exact_blocks
from vkq.quantize.hidden_units import HiddenUnits, hidden_units
from vkq.weights.dense import DenseMatrix


def sortable(graph: Graph, wanted: Sequence[InputGroup]) -> list[HiddenUnits]:
    """The units of float MLPs. A saved model takes its biases from the source, in their order."""
    return [
        units
        for layer in graph.layers
        for units in hidden_units(layer)
        if units.writers in wanted
        and (units.reader,) in wanted
        and all(op.projection.bias is None for op in units.writers)
        and all(isinstance(op.projection.matrix, DenseMatrix) for op in units.matmuls)
    ]


def sort_statistics(
    device: Device, statistics: Iterable[Observed], every: Sequence[HiddenUnits]
) -> Iterator[tuple[Observed, np.ndarray | None]]:
    """The statistics as of the sorted model, each with the new order of its rows, if it has one.

    They are changed in place, as a GPU may not hold a second Hessian.
    """
    readers: dict[InputGroup, InputGroup] = {units.writers: (units.reader,) for units in every}
    column_orders: dict[InputGroup, np.ndarray] = {}
    for seen in statistics:
        if (columns := column_orders.get(seen.group)) is not None:
            seen.hessian[:] = arrays.take(arrays.take(seen.hessian, columns, 0), columns, 1)
            seen.weights[0][:] = arrays.take(seen.weights[0], columns, 1)
        rows = _order(device, seen, readers[seen.group]) if seen.group in readers else None
        if rows is not None:
            column_orders[readers[seen.group]] = rows
            for each in (*seen.weights, *seen.importances):
                each[:] = arrays.take(each, rows, 0)
        yield seen, rows


def _order(device: Device, seen: Observed, reader: InputGroup) -> np.ndarray | None:
    """The units, the least important first. None if that would break up exact blocks."""
    down = device.weights(reader[0].projection, reader[0].input_width)
    if any(map(has_exact_blocks, (*seen.weights, down))):
        return None
    pairs = zip(seen.weights, seen.importances, strict=True)
    harms = [to_numpy(energies(matrix)).astype(np.float64) * each for matrix, each in pairs]
    return np.argsort(np.prod(harms, 0), kind="stable").astype(np.int32)


def with_sorted_units(graph: Graph, orders: Mapping[InputGroup, np.ndarray]) -> Graph:
    """The same float model, with the rows of these groups in these orders.

    No weights are copied: the matrix that reads the units gathers them back into its own order.
    """
    layers = []
    for layer in graph.layers:
        moved = []
        for units in hidden_units(layer):
            if (order := orders.get(units.writers)) is not None:
                writers, reader = projections_of(units.writers), units.reader.projection
                moved += [replace(p, matrix=p.matrix.take_rows(order)) for p in writers]
                back = replace(reader.transform, permutation=np.argsort(order))
                moved.append(replace(reader, transform=back))
        layers.append(with_projections(layer, moved))
    return replace(graph, layers=tuple(layers))
