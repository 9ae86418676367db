"""GPTQ, as AutoGPTQ and GPTQModel store it."""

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
from vkq.weights.projection import Projection
from vkq.weights.raw import RawRows
from vkq.weights.transform import InputTransform


def read_gptq(settings: Config) -> Callable[[Shards], FloatWeights]:
    bits = settings.count("bits")
    if bits not in (2, 3, 4, 8):
        raise ModelError(f"GPTQ of {bits} bits is not supported: use one of 2, 3, 4 or 8 bits")
    key = "checkpoint_format" if settings.values.get("checkpoint_format") else "format"
    return partial(
        _GptqWeights,
        bits=bits,
        group=read_group(settings),
        version=settings.choice(key, ("gptq", "gptq_v2")),
        symmetric=settings.flag("sym", False),
    )


class _GptqWeights(ZeroPointWeights):
    parts = (*ZeroPointWeights.parts, "g_idx")

    def __init__(
        self, shards: Shards, bits: int, group: int, version: str, symmetric: bool
    ) -> None:
        super().__init__(shards, bits, group)
        self._version, self._symmetric = version, symmetric
        self._orders: dict[str, np.ndarray | None] = {}

    def _quantized(self, name: str, layer: str) -> Projection:
        words, rows = self._matrix(f"{layer}.qweight", WORDS).shape
        columns = 32 * words // self._bits
        matrix = self._deferred(layer, rows, columns)
        order = self._orders[layer] = self._order(f"{layer}.g_idx", columns)
        return Projection(name, matrix, InputTransform(permutation=order))

    def _codes(self, layer: str, start: int, stop: int) -> np.ndarray:
        words = self._array(f"{layer}.qweight", WORDS)
        codes, order = unpack_fields(words[:, start:stop].T, self._bits), self._orders[layer]
        return codes if order is None else codes.take(order, 1)

    def _raw(self, layer: str, converter: Converter) -> RawRows:
        words, order = self._array(f"{layer}.qweight", WORDS).T, self._orders[layer]
        # Under act-order a column may come from anywhere, so the unit is a whole row.
        places = self._bits * (np.arange(converter.width) if order is None else order.astype(int))
        size = len(places) * self._bits // 8
        return converter.raw("GPTQ", places, size, words, order=np.arange(len(words)))

    def _zeros(self, layer: str, words: np.ndarray, rows: int) -> np.ndarray:
        zeros = self._zero_points(words)[:, :rows]
        middle = 2 ** (self._bits - 1)
        if self._symmetric and (wrong := zeros[zeros != middle]).size:
            raise ModelError(
                f"tensor {layer}.qzeros is inconsistent with the config: read as {self._version} "
                f"it has the zero point {wrong[0]}, but sym needs {middle}; "
                "correct checkpoint_format (gptq or gptq_v2) or sym in quantization_config"
            )
        return zeros

    def _zero_points(self, words: np.ndarray) -> np.ndarray:
        """Version 1 stores each zero point less one, so a zero point of 0 wraps around."""
        if self._version != "gptq":
            return unpack_fields(words, self._bits)
        if self._bits == 3:
            return (unpack_fields(words, 3) + np.uint8(1)) & np.uint8(7)
        # GPTQModel takes the ones off a whole word, where a 0 borrows from its neighbour.
        ones = np.uint32(0xFFFFFFFF // (2**self._bits - 1))
        return unpack_fields(words.view(np.uint32) + ones, self._bits)

    def _order(self, name: str, columns: int) -> np.ndarray | None:
        """The columns sorted by group, if act-order has scattered them."""
        if name not in self._tensors:
            return None
        groups = self._shaped(name, WORDS, columns)
        in_order = np.arange(columns) // (self._group or columns)
        if np.array_equal(groups, in_order):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise ModelError(
                f"tensor {name} does not give each group group_size columns: "
                "check that the config belongs to these weights"
            )
        return order
