"""AWQ, as AutoAWQ stores it for its GEMM kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from vkq.checkpoints.config import Config
from vkq.checkpoints.safetensors.float_weights import FloatWeights
from vkq.checkpoints.safetensors.shards import Shards
from vkq.checkpoints.safetensors.zero_points import (
    WORDS,
    ZeroPointWeights,
    read_group,
    unpack_fields,
)
from vkq.errors import ModelError
from vkq.weights.converter import Converter
from vkq.weights.packed import ceil_div
from vkq.weights.projection import Projection
from vkq.weights.raw import RawRows
from vkq.weights.transform import InputTransform

_BITS = 4
_FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # a word holds four even outputs, then four odd ones


def read_awq(settings: Config) -> Callable[[Shards], FloatWeights]:
    bits = settings.count("bits", _BITS)
    version = settings.text("version", settings.text("format", "gemm")).lower()
    if (bits, version) != (_BITS, "gemm"):  # with zero_point off, qzeros still holds the middle
        raise ModelError(
            f"the AWQ in {settings.source} (version {version!r}, {bits} bits) is not supported: "
            "use a checkpoint of version 'gemm', with 4 bits"
        )
    return partial(_AwqWeights, bits=bits, group=read_group(settings))


class _AwqWeights(ZeroPointWeights):
    def _quantized(self, name: str, layer: str) -> Projection:
        columns, words = self._matrix(f"{layer}.qweight", WORDS).shape
        return Projection(name, self._deferred(layer, 8 * words, columns), InputTransform())

    def _codes(self, layer: str, start: int, stop: int) -> np.ndarray:
        words = self._array(f"{layer}.qweight", WORDS)[:, start // 8 : ceil_div(stop, 8)]
        columns = len(words)
        # Turning the words takes an eighth of the steps that turning their fields would.
        fields = unpack_fields(words.T, _BITS).reshape(-1, columns, 8).swapaxes(1, 2)
        codes = np.ascontiguousarray(fields[:, _FIELD_OF_OUTPUT]).reshape(-1, columns)
        return codes[: stop - start]

    def _raw(self, layer: str, converter: Converter) -> RawRows:
        words, width = self._array(f"{layer}.qweight", WORDS).T, converter.width
        order, shifts = (
            np.arange(len(words)).repeat(8),
            _BITS * np.tile(_FIELD_OF_OUTPUT, len(words)),
        )
        places = 32 * np.arange(width)
        return converter.raw("AWQ", places, 4 * width, words, order=order, shifts=shifts, sharing=8)

    def _zeros(self, layer: str, words: np.ndarray, rows: int) -> np.ndarray:
        fields = unpack_fields(words, _BITS)
        return fields.reshape(-1, 8)[:, _FIELD_OF_OUTPUT].reshape(fields.shape)[:, :rows]
