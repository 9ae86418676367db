"""`--effort high`: gradient descent on a fitted layer's codes, scales and smoothing.

Fitting sees one matrix at a time. This sees through attention and the activation function, and
weighs the layer's error by what it would do to the model's predictions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vkq.arrays import like, straight_through, to_numpy
from vkq.graph import reference
from vkq.graph.graph import Block
from vkq.graph.ops import Linear
from vkq.quantize.basis import in_basis
from vkq.quantize.calibrate.blocks import (
    Stream,
    inputs_on,
    length_of,
    stream_gains,
    with_projections,
)
from vkq.quantize.calibrate.first_tokens import context_for
from vkq.quantize.calibrate.torch_device import TorchDevice, TorchWeights
from vkq.quantize.gptq import STEPS, TOPS
from vkq.weights.pack import pack_codes
from vkq.weights.packed import BLOCK_ROWS, PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import FLOAT_ACTIVATIONS

_CODE_RATE = 0.015  # of Adam, in levels
_SCALE_RATE = 0.006  # likewise, in levels by which the largest weight moves
_EPOCHS = 2
_WARM_UP = 4  # steps
_JUDGING = 16  # one chunk in so many is not learned from, and decides whether learning gained
_DAMPING = 0.1  # of the Fisher information, which comes from few tokens


class _Matrix:
    """A matrix whose codes are floats, rounded at each use, and whose scales have factors.

    Tensors are [tiles, rows of a tile, blocks, columns of a block], or broadcast to that.
    """

    def __init__(self, matrix: PackedMatrix, original: Tensor) -> None:
        self._matrix = matrix
        self._tops, steps = (
            like(original, t[matrix.modes][:, None, :, None]) for t in (TOPS, STEPS)
        )
        self.unit = 1 / (float(self._tops.mean()) + 0.5)  # the factor's logarithm for one level
        scales = self._tiled(like(original, matrix.tables["scales"]).float(), 1)
        self._spacing = scales * steps
        codes = self._tiled(like(original, matrix.values()).float() - matrix.center) / steps
        # A code that error feedback moved far from its weight is the first to be tried elsewhere.
        leaning = (self._tiled(original) / self._spacing - codes).nan_to_num() / 2
        self.codes = (codes + leaning.clip(-0.49, 0.49)).requires_grad_()
        self.scales = torch.zeros_like(scales, requires_grad=True)

    def weights(self) -> Tensor:
        codes = straight_through(self._rounded(), self.codes)
        return self._flat(codes * (self._spacing * (self.scales * self.unit).exp()))

    def packed(self) -> PackedMatrix:
        matrix, scales = self._matrix, self._matrix.tables["scales"]
        codes = to_numpy(self._flat(self._rounded() + self._tops).byte())
        logarithms = (self.scales * self.unit).reshape(-1, scales.shape[1])[: len(scales)]
        words = pack_codes(np.ascontiguousarray(codes), matrix.modes, matrix.width).words
        return replace(matrix, words=words, scales=_scaled(scales, logarithms))

    def _rounded(self) -> Tensor:
        codes = (self.codes.detach() + self._tops).round_().sub_(self._tops)
        return codes.clip_(-self._tops, self._tops)

    def _tiled(self, rows: Tensor, width: int | None = None) -> Tensor:
        width = width or self._matrix.width
        padded = torch.nn.functional.pad(
            rows, (0, -rows.shape[1] % width, 0, -len(rows) % BLOCK_ROWS)
        )
        return padded.reshape(len(self._matrix.modes), BLOCK_ROWS, -1, width)

    def _flat(self, tiled: Tensor) -> Tensor:
        rows, columns = self._matrix.shape
        return tiled.reshape(len(tiled) * BLOCK_ROWS, -1)[:rows, :columns]


class _Learner(TorchWeights):
    """The layer's weights, as functions of what is learned."""

    def __init__(self, device: TorchDevice, layer: Block, fitted: Sequence[Projection]) -> None:
        super().__init__()
        self._type = device.fast_type
        ops = {op.projection.name: op for op in layer.find(Linear)}
        self._matrices: dict[Projection, _Matrix] = {}
        for each in fitted:
            assert isinstance(each.matrix, PackedMatrix)
            original = device.weights(ops[each.name].projection, ops[each.name].input_width)
            moved = in_basis(original, each.transform, each.width)
            self._matrices[each] = _Matrix(each.matrix, moved)
        self._smoothing = {
            p.transform: (matrix.scales.new_zeros(len(vector), requires_grad=True), matrix.unit)
            for p, matrix in self._matrices.items()
            if (vector := p.transform.smoothing) is not None
        }
        self.codes = [matrix.codes for matrix in self._matrices.values()]
        self.scales = [matrix.scales for matrix in self._matrices.values()]
        self.scales += [logarithms for logarithms, _ in self._smoothing.values()]

    def renew(self) -> None:
        self.experts.clear()
        self.floats |= {p: matrix.weights().to(self._type) for p, matrix in self._matrices.items()}

    def prepare(self, x: Tensor, projection: Projection) -> Tensor:
        transform = projection.transform
        if transform in self._smoothing:
            logarithms, unit = self._smoothing[transform]
            x = x * (logarithms * unit).exp()
        if not transform.is_narrow:  # rounding to 8 bits would cost time, and teach nothing
            transform = replace(transform, act_bits=FLOAT_ACTIVATIONS)
        return replace(projection, transform=transform).prepare(x)

    def projections(self) -> list[Projection]:
        transforms = {
            old: replace(old, smoothing=_scaled(old.smoothing, logarithms * unit))
            for old, (logarithms, unit) in self._smoothing.items()
            if old.smoothing is not None
        }
        return [
            replace(p, matrix=matrix.packed(), transform=transforms.get(p.transform, p.transform))
            for p, matrix in self._matrices.items()
        ]


def _scaled(values: np.ndarray, logarithms: Tensor) -> np.ndarray:
    return (values * np.exp(to_numpy(logarithms))).astype(values.dtype)


def learn_layer(
    device: TorchDevice,
    original: Block,
    fitted: list[Projection],
    inputs: Stream,
    targets: Stream,
    fisher: np.ndarray,
) -> list[Projection]:
    """Projections that bring the quantized model's inputs closer to the float model's outputs.

    A short text cannot teach so many codes. Then only the scales and the smoothing are learned,
    and if those gain nothing either, the fitted projections stay.
    """
    metric = device.put(fisher + np.eye(len(fisher), dtype=np.float32) * np.float32(_DAMPING))
    gains = stream_gains(targets, original.output)

    def loss(layer: Block, weights: TorchWeights, chunk: int) -> Tensor:
        context = replace(device.context(length_of(inputs)), weights=weights)
        given = inputs_on(device, layer, inputs[chunk])
        out = reference.trace(layer, context_for(inputs[chunk], context), given)[layer.output]
        error = (out - device.put(targets[chunk][layer.output])) * device.put(gains[chunk])
        return (error @ metric * error).mean()

    def judged(projections: list[Projection]) -> float:
        layer, weights = with_projections(original, projections), TorchWeights()
        return sum(float(loss(layer, weights, at)) for at in range(0, len(inputs), _JUDGING))

    layer, before = with_projections(original, fitted), judged(fitted)
    chunks = np.flatnonzero(np.arange(len(inputs)) % _JUDGING)
    for code_rate in _CODE_RATE, 0:
        learner = _Learner(device, original, fitted)
        finite = _descend(learner, partial(loss, layer), chunks, code_rate)
        if finite and judged(learned := learner.projections()) < before:
            return learned
        del learner  # the device need not hold two
    return fitted


def _descend(
    learner: _Learner,
    loss: Callable[[TorchWeights, int], Tensor],
    chunks: np.ndarray,
    code_rate: float,
) -> bool:
    """Runs Adam, a chunk at a step. Returns whether all stayed finite."""
    random = np.random.default_rng(0)
    order = np.concatenate([random.permutation(chunks) for _ in range(_EPOCHS)]).tolist()
    groups = [{"params": learner.codes}, {"params": learner.scales}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-20, fused=True)
    for step, chunk in enumerate(order):
        share = min(1, (step + 1) / _WARM_UP) * (1 - step / len(order))
        for group, rate in zip(optimizer.param_groups, (code_rate, _SCALE_RATE), strict=True):
            group["lr"] = rate * share
        learner.renew()
        loss(learner, chunk).backward()
        optimizer.step()
        optimizer.zero_grad()
    return all(each.isfinite().all() for each in (*learner.codes, *learner.scales))
