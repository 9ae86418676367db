"""A GGUF model's tensors, under Hugging Face's names."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.architectures import Architecture
from vkq.checkpoints.gguf.matrices import read_matrix, read_vector
from vkq.checkpoints.gguf.parts import Part
from vkq.checkpoints.gguf.tensor_types import I2_S
from vkq.checkpoints.gguf.tensors import Tensor
from vkq.checkpoints.reading import damaged
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

_SAMPLE_BYTES = 256
_MAX_TAPS = 8


class GgufWeights:
    def __init__(
        self,
        parts: Sequence[Part],
        stored: Sequence[Tensor],
        architecture: Architecture,
        config: Config,
    ) -> None:
        self._tensors = {architecture.rename(tensor.name): tensor for tensor in stored}
        if len(self._tensors) < len(stored):
            raise damaged(parts[0].path, "it holds a tensor under two names")
        self._token_scale = architecture.token_scale
        self._paired_head = config.count("head_dim") if architecture.paired_rope else 0
        self.names = self._tensors.keys()
        self.fingerprint = _fingerprint(parts, stored)
        self.stamps = [part.stamp for part in parts]

    def vector(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        if tensor.name.endswith("_exps.bias"):  # one expert's follows another's
            tensor = replace(tensor, shape=(math.prod(tensor.shape),))
        if len(tensor.shape) == 2 and tensor.shape[1] <= _MAX_TAPS:  # a convolution's filters
            return read_matrix(tensor).to_float()
        return read_vector(tensor, self._pairing(tensor))

    def projection(self, name: str) -> Projection:
        tensor = self._tensors[name]
        if "exp" in tensor.name and tensor.shape:  # experts have a third axis, and a gate only one
            tensor = replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
        matrix = read_matrix(tensor, self._pairing(tensor))
        if isinstance(matrix, DenseMatrix):
            return Projection(name, matrix)
        # I2_S is made for layers that were trained with one activation scale for a token.
        by_token = tensor.name.startswith("blk.") and (self._token_scale or tensor.type is I2_S)
        return Projection(name, matrix, InputTransform(token_scale=by_token))

    def _pairing(self, tensor: Tensor) -> int:
        return self._paired_head if ".attn_q." in tensor.name or ".attn_k." in tensor.name else 0


def _fingerprint(parts: Sequence[Part], tensors: Sequence[Tensor]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.stamp.key)
    for tensor in tensors:  # Windows keeps no time of the last change
        digest.update(tensor.data[:_SAMPLE_BYTES].tobytes())
    return digest.hexdigest()
