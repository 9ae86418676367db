"""The second pass: fits each matrix to the float model's outputs, from the quantized one's inputs.

So a matrix also undoes what it can of the errors before it, those of rounded activations included.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vkq.backends.numpy.weights import Weights
from vkq.errors import ModelError
from vkq.graph.ops import Add, Attention
from vkq.quantize.basis import float_weights, in_basis
from vkq.quantize.calibrate.blocks import (
    InputGroup,
    Live,
    Stage,
    finish,
    projections_of,
    read,
    run_attention,
    stage_weights,
    token_gains,
)
from vkq.quantize.gptq import Factor
from vkq.weights.packed import PackedMatrix, round_up
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

# Takes the weights in the transform's basis, the factor of their input's Hessian, and the drift.
Quantizer = Callable[[np.ndarray, Factor, np.ndarray], PackedMatrix]


@dataclass(frozen=True)
class Recipe:
    """For the projections that read one input."""

    transform: InputTransform
    width: int
    quantizers: Sequence[Quantizer]


def fit_stage(
    stage: Stage, streams: np.ndarray, recipes: Mapping[InputGroup, Recipe]
) -> list[Projection]:
    """The stage's new projections. Those with no recipe stay as they are.

    `streams` is the input of the float model's stage and of the quantized one's, [2, chunks,
    length, width]. It becomes their output.
    """
    floats, rounded = ([{stage.source: x} for x in stream] for stream in streams)
    fitted: list[Projection] = []
    for step in stage.steps:
        if isinstance(step, Attention):
            for live in (*floats, *rounded):
                run_attention(step, live)
            continue
        weights, projections = stage_weights(), projections_of(step)
        if step in recipes:
            projections = _fit(step, recipes[step], floats, rounded, weights)
            fitted += projections
        else:
            for live in floats:
                _advance(step, projections, live, weights)
        for live in rounded:
            _advance(step, projections, live, weights)
    for stream, lives in zip(streams, (floats, rounded), strict=True):
        stream[:] = [live[stage.out] for live in lives]
    return fitted


def _advance(
    readers: InputGroup, projections: Sequence[Projection], live: Live, weights: Weights
) -> tuple[np.ndarray, list[np.ndarray]]:
    inputs = read(readers[0], live)
    products = [weights.project(inputs, projection) for projection in projections]
    for op, product in zip(readers, products, strict=True):
        finish(op, product, live)
    return inputs, products


def _fit(
    readers: InputGroup, recipe: Recipe, floats: list[Live], rounded: list[Live], weights: Weights
) -> list[Projection]:
    """Also advances the float model. Sums are kept apart for the two halves of the text."""
    originals, width = projections_of(readers), readers[0].source.width
    columns = round_up(width, recipe.width)
    hessians = np.zeros((2, columns, columns), np.float32)
    overlaps = [np.zeros((2, p.rows, columns), np.float32) for p in originals]
    tokens = 0
    for index, (ideal, real) in enumerate(zip(floats, rounded, strict=True)):
        inputs, products = _advance(readers, originals, ideal, weights)
        gains = token_gains(readers, ideal, inputs)
        x = recipe.transform.apply(read(readers[0], real), columns, recipe.width) * gains
        half, tokens = 2 * index // len(floats), tokens + len(x)
        hessians[half] += x.T @ x
        x *= gains
        for op, target, overlap in zip(readers, products, overlaps, strict=True):
            if (bias := op.projections[0].bias) is not None:
                target = target - bias
            if isinstance(op.finish, Add):
                target = target + (ideal[op.finish.residual] - real[op.finish.residual])
            overlap[half] += target.T @ x
    weights.clear()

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
