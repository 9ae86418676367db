"""The precision in which each dense layer is multiplied."""

from dataclasses import replace
from typing import cast, get_args

from vkq.errors import InputError
from vkq.graph.graph import Graph
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import DensePrecision, Projection


def precision_rules(setting: object) -> list[tuple[str, DensePrecision]]:
    """From "tf32,c_fc=fp16": each part of a name, with the precision of the layers that have it."""
    rules = [rule.strip().rpartition("=") for rule in str(setting).split(",")]
    if not isinstance(setting, str) or any(r[2] not in get_args(DensePrecision) for r in rules):
        raise InputError(
            "precision must be fp32, tf32 or fp16, or a list such as tf32,down_proj=fp32, "
            f"not {setting!r}"
        )
    return [(part, cast(DensePrecision, precision)) for part, _, precision in rules]


def with_dense_precision(graph: Graph, setting: str) -> Graph:
    """A later rule overrides an earlier one."""
    rules = precision_rules(setting)
    layers = [*(layer for layer, _ in graph.block_projections()), *graph.vocabulary_projections()]
    names = [layer.name for layer in layers if isinstance(layer.matrix, DenseMatrix)]
    if not names:
        raise InputError("precision is for float layers, and this model has none: leave it out")
    for part, _ in rules:
        if not any(part in name for name in names):
            raise InputError(f"no float layer has {part!r} in its name: the first is {names[0]}")

    def change(layer: Projection) -> Projection:
        chosen = [precision for part, precision in rules if part in layer.name]
        is_dense = isinstance(layer.matrix, DenseMatrix)
        return replace(layer, precision=chosen[-1]) if chosen and is_dense else layer

    return graph.map_projections(change)
