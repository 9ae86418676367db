"""Tensors stored as f32, f16 or bf16."""

from collections.abc import Collection

import numpy as np

from vkq.checkpoints.safetensors.shards import Shards
from vkq.checkpoints.unpacked import as_low_bit
from vkq.errors import ModelError
from vkq.weights.dense import DenseMatrix, JoinedDense, to_float32
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

FLOATS = ("F32", "F16", "BF16")


class FloatWeights:
    """Float tensors. The quantized formats build on this for the tensors that they leave alone."""

    def __init__(self, shards: Shards) -> None:
        self._tensors = shards.tensors
        self.names: Collection[str] = shards.tensors.keys()
        self.fingerprint, self.stamps = shards.fingerprint, shards.stamps

    def vector(self, name: str) -> np.ndarray:
        array = self._array(name)
        return to_float32(array.ravel() if ".experts." in name else array)

    def projection(self, name: str) -> Projection:
        if (array := self._array(name)).ndim == 3 and array.size and self._tensors[name].transposed:
            return Projection(name, JoinedDense.of(list(array)))  # as one array, it would be a copy
        matrix = DenseMatrix(self._matrix(name))
        if low_bit := as_low_bit(matrix):
            return Projection(name, low_bit, InputTransform())
        return Projection(name, matrix)

    def _matrix(self, name: str, types: tuple[str, ...] = FLOATS) -> np.ndarray:
        array = self._array(name, types)
        if array.ndim == 3 and ".experts." in name:  # one expert's rows follow another's
            array = array.reshape(-1, array.shape[2])
        if array.ndim != 2 or not array.size:
            raise ModelError(
                f"tensor {name} has shape {list(array.shape)}, which is not a matrix: "
                "check that the config belongs to these weights"
            )
        return array

    def _array(self, name: str, types: tuple[str, ...] = FLOATS) -> np.ndarray:
        if name not in self._tensors:
            raise ModelError(f"tensor {name} is missing: check that the weights are complete")
        tensor = self._tensors[name]
        if tensor.type not in types:
            raise ModelError(
                f"tensor {name} has the unsupported type {tensor.type}, not {' or '.join(types)}: "
                "check that the config's quantization_config describes these weights"
            )
        return tensor.array()
