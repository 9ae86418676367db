"""Experts in MXFP4, as gpt-oss has them: a tensor of 4-bit codes, and one of exponents.

A block with its exponent before it is GGUF's, but for the order of its codes.
"""

from dataclasses import replace

import numpy as np

from vkq.checkpoints.gguf import blocks
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.checkpoints.gguf.packing import packing_of
from vkq.checkpoints.gguf.tensor_types import MXFP4
from vkq.checkpoints.gguf.tensors import Tensor
from vkq.checkpoints.safetensors.float_weights import FloatWeights
from vkq.checkpoints.safetensors.shards import Shards
from vkq.errors import ModelError
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.packed import PackedMatrix, block_width
from vkq.weights.projection import Projection
from vkq.weights.raw import RawRows, ZippedRows, in_order
from vkq.weights.transform import InputTransform

_KIND = replace(MXFP4, name="MXFP4 in pairs", fields=blocks.mxfp4_in_pairs)
_CODES, _EXPONENTS = "_blocks", "_scales"
_NAN = 255  # as an exponent


class Mxfp4Weights(FloatWeights):
    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        stems = [name.removesuffix(_CODES) for name in self.names if name.endswith(_CODES)]
        self._stems = {f"{stem}.weight": stem for stem in stems}
        parts = {stem + ending for stem in stems for ending in (_CODES, _EXPONENTS)}
        self.names = set(self.names) - parts | self._stems.keys()

    def projection(self, name: str) -> Projection:
        if name not in self._stems:
            return super().projection(name)
        stem = self._stems[name]
        codes, exponents = (self._array(stem + end, ("U8",)) for end in (_CODES, _EXPONENTS))
        if codes.shape != (*exponents.shape, 16) or exponents.ndim < 2 or not codes.size:
            raise ModelError(
                f"tensor {stem}{_CODES} does not have 16 bytes for each of its scales: "
                "get an undamaged checkpoint"
            )
        count = exponents.shape[-1]
        rows, columns = exponents.size // count, count * _KIND.block_weights
        parts = exponents.reshape(rows, count, 1), codes.reshape(rows, count, 16)
        data = ZippedRows(parts, in_order(rows))

        def convert(start: int, stop: int) -> PackedMatrix:
            part = data[start:stop]
            matrix = read_matrix(Tensor(name, _KIND, (len(part), columns), part.ravel()))
            assert isinstance(matrix, DeferredMatrix)
            packed = matrix.packed()  # its scales must have one type, whichever rows these are
            return replace(packed, scales=packed.tables["scales"].astype(np.float32))

        def raw() -> RawRows:
            if exponents.max() == _NAN:
                raise ModelError(
                    f"tensor {name} holds NaN or infinity: get an undamaged checkpoint"
                )
            packing = packing_of(_KIND, block_width(columns, _KIND.group))
            return RawRows(packing, columns, data, in_order(rows))

        matrix = DeferredMatrix((rows, columns), lambda: convert, raw)
        return Projection(name, matrix, InputTransform())
