"""`--effort high`: finds which of a matrix's outputs can make up for one another's errors.

A query's error matters only along the keys, and an error in the residual stream only where later
layers read it. The Fisher information of the outputs says so, and rounding then feeds errors from
row to row as well as from column to column, as in YAQA (Tseng et al., 2025).
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from vkq import arrays
from vkq.arrays import Array, library
from vkq.graph.graph import Block, InputGroup
from vkq.graph.ops import Linear, Matmul
from vkq.graph.reference import Live
from vkq.quantize.calibrate.blocks import Stream, gains_of, inputs_on, length_of
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.first_tokens import FirstTokens
from vkq.quantize.calibrate.fitting import Recipe

_STRIDE = 4  # one chunk in so many is enough
_MAX_WIDTH = 2  # in widths of the residual stream. An MLP's hidden units gain nothing.
_TOKENS_PER_ROW = 4  # with fewer, a matrix's Fisher information is mostly noise
_JITTER = 1e-3  # keeps a Fisher matrix from few tokens positive definite


def with_row_feedback(
    device: Device,
    layer: Block,
    inputs: Stream,
    fisher: np.ndarray,
    recipes: Mapping[InputGroup, Recipe],
) -> dict[InputGroup, Recipe]:
    """The layer's recipes, with that feedback. `fisher` is that of the layer's output."""
    groups = [group for group in layer.input_groups if group in recipes]
    sample = [live for live in inputs if not isinstance(live, FirstTokens)][::_STRIDE]
    tokens = len(sample) * length_of(sample)
    most_rows = min(_MAX_WIDTH * len(fisher), tokens // _TOKENS_PER_ROW)
    ops: list[Linear] = [
        op
        for group in groups
        for op in group
        if isinstance(op, Matmul) and op.out.width <= most_rows
    ]
    found = _fishers(device, layer, ops, sample, fisher) if ops else {}

    def changed(group: InputGroup) -> Recipe:
        pairs = zip(group, recipes[group].quantizers, strict=True)
        quantizers = [partial(quantizer, fisher=found.get(op)) for op, quantizer in pairs]
        return replace(recipes[group], quantizers=quantizers)

    return {group: changed(group) for group in groups}


def _fishers(
    device: Device, layer: Block, ops: list[Linear], inputs: Stream, fisher: np.ndarray
) -> dict[Linear, Array]:
    """The Fisher information of each op's output, from random gradients of the layer's."""
    jittered = device.put(fisher + np.float32(_JITTER) * np.eye(len(fisher), dtype=np.float32))
    root, random = library(jittered).linalg.cholesky(jittered), np.random.default_rng(0)
    context = device.context(length_of(inputs))

    def seed(live: Live) -> Live:
        noise = random.standard_normal((length_of(inputs), len(fisher)), np.float32)
        return {layer.output: device.put(noise) @ root.T}

    sums = {op: arrays.zeros(root, (op.out.width,) * 2) for op in ops}
    for live in inputs:
        _, found = device.differentiate(layer, context, inputs_on(device, layer, live), seed)
        for op, total in sums.items():
            rows = found[op.out] * device.put(gains_of(found[op.out]))
            total += rows.T @ rows
    return sums
