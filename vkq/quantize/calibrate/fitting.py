"""The second pass: fits each matrix to the float model's outputs, from the quantized one's inputs.

So a matrix also undoes what it can of the errors before it, those of rounded activations included.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vkq.errors import ModelError
from vkq.graph.graph import Block, InputGroup
from vkq.graph.ops import Matmul
from vkq.graph.reference import Context, Live, drop_spent, evaluate
from vkq.quantize.basis import float_weights, in_basis
from vkq.quantize.calibrate.blocks import (
    chunk_context,
    input_of,
    projections_of,
    residual_of,
    token_gains,
)
from vkq.quantize.gptq import Factor
from vkq.weights.packed import PackedMatrix, round_up
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

# A quantizer takes weights in the transform's basis, their input's Hessian factor, and the drift.
Quantizer = Callable[[np.ndarray, Factor, np.ndarray], PackedMatrix]


@dataclass(frozen=True)
class Recipe:
    """How to quantize the projections that read one input."""

    transform: InputTransform
    width: int
    quantizers: Sequence[Quantizer]


def fit_layer(
    layer: Block, streams: np.ndarray, recipes: Mapping[InputGroup, Recipe]
) -> list[Projection]:
    """The layer's new projections. Those with no recipe stay as they are.

    `streams` is the input of the float model's layer and of the quantized one's, [2, chunks,
    length, width]. It becomes their output.
    """
    floats, rounded = ([{layer.input: x} for x in stream] for stream in streams)
    groups = {group[0]: group for group in layer.input_groups}
    fitted: list[Projection] = []
    for op in layer.ops:
        context = chunk_context(streams.shape[2])
        if not isinstance(op, Matmul):
            for live in (*floats, *rounded):
                live[op.out] = evaluate(op, context, live)
        elif group := groups.get(op):  # the first of a group runs all of it
            if group in recipes:
                projections = _fit(layer, group, recipes[group], floats, rounded, context)
                fitted += projections
                pairs = zip(group, projections, strict=True)
                group = tuple(replace(member, projection=new) for member, new in pairs)
            else:
                for live in floats:
                    _run(group, context, live)
            for live in rounded:
                _run(group, context, live)
        for live in (*floats, *rounded):
            drop_spent(layer, op, live)
    for stream, lives in zip(streams, (floats, rounded), strict=True):
        stream[:] = [live[layer.output] for live in lives]
    return fitted


def _run(group: InputGroup, context: Context, live: Live) -> None:
    live |= {op.out: evaluate(op, context, live) for op in group}


def _fit(
    layer: Block,
    group: InputGroup,
    recipe: Recipe,
    floats: list[Live],
    rounded: list[Live],
    context: Context,
) -> list[Projection]:
    """Fits one group, and advances the float model past it. Each half of the text has its sums."""
    originals, width = projections_of(group), input_of(group).width
    columns = round_up(width, recipe.width)
    hessians = np.zeros((2, columns, columns), np.float32)
    overlaps = [np.zeros((2, p.rows, columns), np.float32) for p in originals]
    tokens = 0
    for index, (ideal, real) in enumerate(zip(floats, rounded, strict=True)):
        _run(group, context, ideal)
        gains = token_gains(layer, group, ideal)
        x = recipe.transform.apply(real[input_of(group)], columns, recipe.width) * gains
        half, tokens = 2 * index // len(floats), tokens + len(x)
        hessians[half] += x.T @ x
        x *= gains
        for op, overlap in zip(group, overlaps, strict=True):
            target = ideal[op.out]
            if (bias := op.projection.bias) is not None:
                target = target - bias
            if residual := residual_of(layer, op):
                target = target + (ideal[residual] - real[residual])
            overlap[half] += target.T @ x
    context.weights.clear()

    factor, fitted = Factor.of(hessians.sum(0), tokens, recipe.width), []
    for original, overlap, quantizer in zip(originals, overlaps, recipe.quantizers, strict=True):
        matrix = in_basis(float_weights(original, width), recipe.transform, recipe.width)
        halves = [factor.whiten(o - matrix @ h) for o, h in zip(overlap, hessians, strict=True)]
        packed = quantizer(matrix, factor, _agreed(*halves))
        if packed.scales is not None and not np.isfinite(packed.scales).all():
            raise ModelError(
                f"tensor {original.name} holds weights too large for 16-bit scales: "
                "get an undamaged checkpoint, or run it unquantized"
            )
        fitted.append(replace(original, matrix=packed, transform=recipe.transform))
    return fitted


def _agreed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The least-squares correction, shrunk to the share of it that both halves of the text show.

    The rest would fit this text alone. It is judged for each column, and then for each row.
    """
    total, tiny = first + second, np.float32(1e-30)
    energy, shared = np.square(total), 4 * first * second
    by_row = 1 / (energy.sum(1) + tiny)  # every row has an equal say
    columns = (by_row @ shared / (by_row @ energy + tiny)).clip(0, 1)
    rows = (shared @ columns / (energy @ np.square(columns) + tiny)).clip(0, 2)
    return total * np.minimum(rows[:, None] * columns, 1)
