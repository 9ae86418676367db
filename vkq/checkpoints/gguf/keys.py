"""A GGUF file's settings, by the part of each key that follows the architecture's name."""

import copy
from collections.abc import Mapping
from typing import Any

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.matrices import read_vector
from vkq.checkpoints.gguf.tensors import Tensor
from vkq.errors import ModelError


class Keys:
    def __init__(self, metadata: Config, prefix: str, tensors: Mapping[str, Tensor]) -> None:
        self.metadata = metadata
        self.tensors = tensors
        self.tensors_read: set[str] = set()  # those that hold settings, or are left out
        self._prefix = prefix

    def get(self, key: str) -> Any:
        """The value, unchecked, or None."""
        return self.metadata.values.get(f"{self._prefix}.{key}")

    def has(self, key: str) -> bool:
        """Whether the setting is in use. Writers give 0 for one that is not."""
        return bool(self.get(key))

    def count(self, key: str, default: int | None = None) -> int:
        return self.metadata.count(f"{self._prefix}.{key}", default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.metadata.number(f"{self._prefix}.{key}", default)

    def text(self, key: str, default: str) -> str:
        return self.metadata.text(f"{self._prefix}.{key}", default)

    def with_value(self, key: str, value: Any) -> "Keys":
        changed = copy.copy(self)
        changed.metadata = self.metadata.with_values(**{f"{self._prefix}.{key}": value})
        return changed

    def layer_counts(self, key: str) -> list[int]:
        """A number for each layer. A file may give one for all."""
        if not isinstance(self.get(key), list):
            return [self.count(key)] * self.count("block_count")
        counts = self.metadata.integers(f"{self._prefix}.{key}")
        if len(counts) != self.count("block_count"):
            raise self.refusal(key, "it has a number for each layer")
        return counts

    def layer_flags(self, key: str) -> list[bool]:
        return self.metadata.flags(f"{self._prefix}.{key}", self.count("block_count"))

    def factors(self, name: str, size: int) -> list[float]:
        """A list of positive numbers that the file stores as a tensor."""
        tensor = self.tensors.get(name)
        if not (tensor and tensor.shape == (size,) and read_vector(tensor).min() > 0):
            raise ModelError(
                f"tensor {name} must hold {size} positive numbers: get an undamaged checkpoint"
            )
        self.tensors_read.add(name)
        return read_vector(tensor).tolist()

    def refusal(self, key: str, condition: str) -> ModelError:
        return ModelError(
            f"{self._prefix}.{key} = {self.get(key)!r} in {self.metadata.source} is not supported: "
            f"use a model where {condition}"
        )
