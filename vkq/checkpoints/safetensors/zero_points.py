"""What GPTQ and AWQ share: weight = scale * (code - zero point), in groups of columns."""

from functools import cache, partial
from typing import Any

import numpy as np

from vkq.checkpoints.config import Config
from vkq.checkpoints.finite import require_finite
from vkq.checkpoints.safetensors.float_weights import FLOATS, FloatWeights
from vkq.checkpoints.safetensors.shards import Shards
from vkq.checkpoints.unpacked import fits_halves
from vkq.errors import ModelError
from vkq.weights.converter import Converter
from vkq.weights.deferred import DeferredMatrix, row_runs
from vkq.weights.dense import to_float32
from vkq.weights.modes import bipolar
from vkq.weights.packed import GROUPS, WHOLE_ROW, block_width, ceil_div
from vkq.weights.projection import Projection
from vkq.weights.raw import RawRows

WORDS = ("I32", "U32")


class ZeroPointWeights(FloatWeights):
    """Shows each layer's several tensors as one, under the name that a float matrix would have."""

    parts: tuple[str, ...] = ("qweight", "qzeros", "scales")

    def __init__(self, shards: Shards, bits: int, group: int) -> None:
        super().__init__(shards)
        self._bits, self._group = bits, group
        layers = [name[: -len(".qweight")] for name in shards.tensors if name.endswith(".qweight")]
        self._layers = {f"{layer}.weight": layer for layer in layers}
        hidden = {f"{layer}.{part}" for layer in layers for part in self.parts}
        self.names = (shards.tensors.keys() - hidden) | self._layers.keys()

    def projection(self, name: str) -> Projection:
        if name in self._layers:
            return self._quantized(name, self._layers[name])
        return super().projection(name)

    def _quantized(self, name: str, layer: str) -> Projection:
        raise NotImplementedError

    def _codes(self, layer: str, start: int, stop: int) -> np.ndarray:
        """uint8 [stop - start, columns], with the columns sorted by group."""
        raise NotImplementedError

    def _raw(self, layer: str, converter: Converter) -> RawRows:
        """The same codes, where they lie in the file."""
        raise NotImplementedError

    def _zeros(self, layer: str, words: np.ndarray, rows: int) -> np.ndarray:
        """The zero points [groups, rows], from the words of `qzeros`."""
        raise NotImplementedError

    def _deferred(self, layer: str, rows: int, columns: int) -> DeferredMatrix:
        groups = ceil_div(columns, self._group or columns)
        scales = self._shaped(f"{layer}.scales", FLOATS, groups, rows)
        zeros = self._shaped(f"{layer}.qzeros", WORDS, groups, ceil_div(rows * self._bits, 32))
        scan = cache(partial(self._scan, layer, (rows, columns), scales, zeros))
        return DeferredMatrix((rows, columns), scan, lambda: self._raw(layer, scan()))

    def _shaped(self, name: str, types: tuple[str, ...], *shape: int) -> np.ndarray:
        array = self._array(name, types)
        if array.shape != shape:
            raise ModelError(
                f"tensor {name} has shape {list(array.shape)} where the config implies "
                f"{list(shape)}: check bits and group_size in its quantization_config"
            )
        return array

    def _scan(
        self, layer: str, shape: tuple[int, int], scales: np.ndarray, zeros: np.ndarray
    ) -> Converter:
        """Checks a layer's tables, and gives the function that packs its rows.

        With v = 2 * code - top, scale * (code - zero) is scale / 2 * (v - (2 * zero - top)).
        """
        require_finite(f"{layer}.scales", scales)
        mode, bits, (rows, columns) = bipolar(self._bits), self._bits, shape
        group = self._group and max(size for size in GROUPS if self._group % size == 0)
        source = np.arange(0, columns, group or columns) // (self._group or columns)

        def halves(run: slice) -> np.ndarray:
            return np.ascontiguousarray(to_float32(scales[source, run]).T) / np.float32(2)

        def centers(run: slice) -> np.ndarray:
            words = zeros[source, run.start * bits // 32 : ceil_div(run.stop * bits, 32)]
            points = self._zeros(layer, words, run.stop - run.start)
            return 2 * np.ascontiguousarray(points.T, np.int16) - np.int16(mode.highest)

        runs = row_runs(rows, len(source))
        scale_type = np.float16 if all(fits_halves(halves(run)) for run in runs) else np.float32
        symmetric = all((centers(run) == 1).all() for run in runs)  # every zero is in the middle

        def tables(start: int, stop: int) -> dict[str, Any]:
            run = slice(start, stop)
            zero = {"center": 1.0} if symmetric else {"centers": centers(run)}
            return {"group": group, "scales": halves(run).astype(scale_type), **zero}

        codes = partial(self._codes, layer)
        return Converter(columns, mode, block_width(columns, group), codes, tables)


def read_group(settings: Config) -> int:
    size = settings.integer("group_size", 128)
    if size == -1:
        return WHOLE_ROW
    if not 0 < size < 2**31 or size % GROUPS[0]:
        raise ModelError(
            f"group_size {size} in {settings.source} is not supported: "
            f"use a checkpoint with a multiple of {GROUPS[0]}, or -1"
        )
    return size


def unpack_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row of words is one stream of fields, low bits first. They come out as uint8."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    count = stream.shape[1] * 8 // bits
    if missing := -stream.shape[1] % bits:
        stream = np.pad(stream, ((0, 0), (0, missing)))
    runs = stream.reshape(-1, bits)  # of eight fields
    fields = np.empty((len(runs), 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[:, byte] >> shift
        if shift + bits > 8:
            field |= runs[:, byte + 1] << (8 - shift)
        fields[:, index] = field & (2**bits - 1)
    return fields.reshape(len(words), -1)[:, :count]
