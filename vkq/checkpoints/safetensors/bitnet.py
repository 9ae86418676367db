"""BitNet's ternary layers as transformers stores them: packed, or as master weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from vkq.checkpoints.bit_pairs import has_fourth_code
from vkq.checkpoints.config import Config
from vkq.checkpoints.finite import require_finite
from vkq.checkpoints.safetensors.float_weights import FLOATS, FloatWeights
from vkq.checkpoints.safetensors.shards import Shards
from vkq.errors import ModelError
from vkq.weights.converter import Converter
from vkq.weights.deferred import DeferredMatrix, row_runs
from vkq.weights.dense import DenseMatrix, to_float32
from vkq.weights.modes import TERNARY
from vkq.weights.packed import block_width
from vkq.weights.projection import Projection
from vkq.weights.raw import RawRows
from vkq.weights.transform import InputTransform

_ACTIVATIONS = InputTransform(token_scale=True)  # as in training
_MIN_SCALE = 1e-5


@dataclass(frozen=True)
class BitNetFormat:
    multiplies: bool  # by the stored scale, which otherwise divides
    online: bool
    kept_float: tuple[str, ...]  # how the names of such layers begin or end

    def __call__(self, shards: Shards) -> FloatWeights:
        return _BitNetWeights(shards, self)


def read_bitnet(settings: Config) -> BitNetFormat:
    if "offline_quantization" in settings.values and not settings.values.get("linear_class"):
        raise ModelError(
            f"{settings.source} has no linear_class, which says whether scales multiply or "
            "divide: download the model's latest revision"
        )
    if settings.flag("use_rms_norm", False):
        raise ModelError(
            f"use_rms_norm in {settings.source} is not supported: "
            "use a model with no norms inside its linear layers"
        )
    linear = settings.choice("linear_class", ("bitlinear", "autobitlinear"))
    online = settings.choice("quantization_mode", ("offline", "online")) == "online"
    kept = settings.texts("modules_to_not_convert", ["lm_head"])
    if online and not all(re.fullmatch(r"[\w.]+", name) for name in kept):
        raise ModelError(f"modules_to_not_convert in {settings.source} must list plain layer names")
    return BitNetFormat(linear == "autobitlinear", online, (*kept, "embed_tokens"))


class _BitNetWeights(FloatWeights):
    def __init__(self, shards: Shards, form: BitNetFormat) -> None:
        super().__init__(shards)
        self._form = form
        self._scaled = {name for name in shards.tensors if f"{name}_scale" in shards.tensors}
        self.names = shards.tensors.keys() - {f"{name}_scale" for name in self._scaled}

    def vector(self, name: str) -> np.ndarray:
        vector, weight = super().vector(name), name.removesuffix("bias") + "weight"
        if self._form.multiplies and weight in self._scaled:  # this class scales its bias too
            return vector * self._scale(weight)
        return vector

    def projection(self, name: str) -> Projection:
        if name in self._scaled or self._tensors[name].type == "U8":
            stored = self._matrix(name, ("U8", *FLOATS))
            scale = self._scale(name)
            if stored.dtype == np.uint8:
                matrix = _packed_matrix(name, stored, scale)
            else:
                shape = len(stored), stored.shape[1]
                matrix = DeferredMatrix(shape, partial(_survey_values, name, stored, scale))
            return Projection(name, matrix, _ACTIVATIONS)
        layer, kept = name.removesuffix(".weight"), self._form.kept_float
        if self._scaled or layer.startswith(kept) or layer.endswith(kept):
            return super().projection(name)
        if not self._form.online:
            # Falcon-E comes as master weights and as multiplied-out ones, under the same config.
            found = super().projection(name)
            if not isinstance(found.matrix, DenseMatrix):
                return replace(found, transform=_ACTIVATIONS)
        master = self._matrix(name)
        matrix = DeferredMatrix(
            (len(master), master.shape[1]), partial(_survey_master, name, master)
        )
        return Projection(name, matrix, _ACTIVATIONS)

    def _scale(self, weight: str) -> np.float32:
        name = f"{weight}_scale"
        stored = to_float32(self._array(name)).ravel()
        with np.errstate(all="ignore"):
            scale = stored if self._form.multiplies else 1 / stored
        if stored.size != 1 or not np.isfinite([stored, scale]).all():
            raise ModelError(f"tensor {name} is not one finite scale: get an undamaged checkpoint")
        return scale[0]


def _packed_matrix(name: str, stored: np.ndarray, scale: np.float32) -> DeferredMatrix:
    """A byte holds one row from each quarter of the matrix."""
    scan, rows = cache(partial(_survey_packed, name, stored, scale)), 4 * len(stored)

    def raw() -> RawRows:
        width, (quarters, order) = scan().width, np.divmod(np.arange(rows), len(stored))
        places = 8 * np.arange(width)
        return scan().raw("BitNet", places, width, stored, order=order, shifts=2 * quarters)

    return DeferredMatrix((rows, stored.shape[1]), scan, raw)


def _survey_packed(name: str, stored: np.ndarray, scale: np.float32) -> Converter:
    if has_fourth_code(stored):
        raise _not_ternary(name)

    def codes(start: int, stop: int) -> np.ndarray:
        quarters, rows = np.divmod(np.arange(start, stop), len(stored))
        return stored[rows] >> (2 * quarters[:, None]).astype(np.uint8) & 3

    return _converter(stored.shape[1], codes, scale)


def _survey_values(name: str, stored: np.ndarray, scale: np.float32) -> Converter:
    for run in row_runs(*stored.shape):
        if not np.isin(to_float32(stored[run]), (-1, 0, 1)).all():
            raise _not_ternary(name)
    return _converter(stored.shape[1], partial(_rounded, stored, np.float32(1)), scale)


def _survey_master(name: str, weights: np.ndarray) -> Converter:
    """The rounding of training: to -1, 0 or 1 times the mean magnitude."""
    require_finite(name, weights)
    runs = row_runs(*weights.shape)
    total = sum(np.abs(to_float32(weights[run])).sum(dtype=np.float64) for run in runs)
    scale = np.float32(max(total / weights.size, _MIN_SCALE))
    return _converter(weights.shape[1], partial(_rounded, weights, np.float32(1) / scale), scale)


def _rounded(weights: np.ndarray, factor: np.float32, start: int, stop: int) -> np.ndarray:
    return (np.rint(to_float32(weights[start:stop]) * factor).clip(-1, 1) + 1).astype(np.uint8)


def _converter(
    columns: int, codes: Callable[[int, int], np.ndarray], scale: np.float32
) -> Converter:
    def tables(start: int, stop: int) -> dict[str, np.ndarray]:
        return {"scales": np.full((stop - start, 1), scale, np.float32)}

    return Converter(columns, TERNARY, block_width(columns), codes, tables)


def _not_ternary(name: str) -> ModelError:
    return ModelError(
        f"tensor {name} holds values that are not ternary: get an undamaged checkpoint"
    )
