"""What every reader returns, and all that a model file sees of it."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from vkq.checkpoints.config import Config
from vkq.checkpoints.finite import require_finite
from vkq.checkpoints.stamps import Stamp
from vkq.errors import ModelError
from vkq.text.tokenizer import Tokenizer
from vkq.weights.packed import round_up
from vkq.weights.projection import Projection
from vkq.weights.sq import SqMatrix


class Weights(Protocol):
    """One way of storing tensors. Names follow Hugging Face's, whatever the format."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def stamps(self) -> Collection[Stamp]:
        """Of the files that are mapped."""

    def vector(self, name: str) -> np.ndarray:
        """The tensor, as float32."""

    def projection(self, name: str) -> Projection:
        """The matrix with the input transform that its format calls for, and no bias."""


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint was read from."""

    name: str = ""  # on the hub, or else its whole path
    path: str = ""  # of its folder or file


class Checkpoint:
    """Checks each tensor against what the model expects, and notes which ones it has read.

    Weights are opened on first use, so that an unsupported model is refused before its download.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer | None, open_weights: Callable[[], Weights]
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.origin = Origin()
        self.floats_read: dict[str, np.ndarray] = {}  # by `vector` and `table`, for saving
        self._open_weights = open_weights
        self._used: set[str] = set()

    @cached_property
    def _weights(self) -> Weights:
        return self._open_weights()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config, of the files' stamps, and of a sample of the weights."""
        identity = json.dumps([self._weights.fingerprint, self.config.values], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Refuses work on weights whose files were written to, before it or during it."""
        self._require_unchanged()
        try:
            yield
        except Exception:
            self._require_unchanged()  # the likelier cause
            raise
        self._require_unchanged()

    def watching(self, report: Callable[[int, int], None]) -> Callable[[int, int], None]:
        """`report`, made to end long work soon after the files are written to."""

        def checked(done: int, total: int) -> None:
            report(done, total)
            self._require_unchanged()

        return checked

    @property
    def names(self) -> Collection[str]:
        return self._weights.names

    def has(self, name: str) -> bool:
        return name in self._weights.names

    def leave_out(self, *names: str) -> None:
        self._used.update(names)

    def vector(self, name: str, size: int) -> np.ndarray:
        self._use(name)
        vector = self._weights.vector(name).copy()  # the file may change while the model runs
        _require_shape(name, vector.shape, (size,))
        require_finite(name, vector)
        self.floats_read[name] = vector
        return vector

    def filters(self, name: str, channels: int, taps: int) -> np.ndarray:
        """A depthwise convolution's weights, as float32 [taps, channels]."""
        self._use(name)
        stored = self._weights.vector(name).copy()
        # GGUF's converter drops the axis of one input.
        _require_shape(name, stored.shape, (channels, *(1,) * (stored.ndim > 2), taps))
        require_finite(name, stored)
        self.floats_read[name] = stored
        return np.ascontiguousarray(stored.reshape(channels, taps).T)

    def table(self, name: str, rows: int, columns: int) -> np.ndarray:
        """A small matrix that is looked up and never multiplied, as float32."""
        stored = self.projection(name, rows, columns)
        table = stored.matrix.to_float().copy()
        require_finite(stored.name, table)
        self.floats_read[stored.name] = table
        return table

    def projection(self, name: str, rows: int, columns: int, *, bias: bool = False) -> Projection:
        """The layer with the tensors `name`.weight and, if asked for, `name`.bias."""
        weight = f"{name}.weight"
        self._use(weight)
        stored = self._weights.projection(weight)
        whole_blocks = stored.transform.rotate or isinstance(stored.matrix, SqMatrix)
        padded = round_up(columns, stored.width) if whole_blocks else columns
        _require_shape(weight, stored.matrix.shape, (rows, padded))
        for vector in (stored.transform.smoothing, stored.transform.permutation):
            if vector is not None:
                _require_shape(f"{weight}'s transform", vector.shape, (columns,))
        offsets = self.vector(f"{name}.bias", rows) if bias else None
        return Projection(weight, stored.matrix, stored.transform, offsets)

    def require_all_used(self, except_endings: tuple[str, ...] = ()) -> None:
        """Refuses leftover tensors. They mean another architecture, which would talk nonsense."""
        left = set(self._weights.names) - self._used
        unused = sorted(n for n in left if not (n.endswith(except_endings) or self._is_no_bias(n)))
        if unused:
            more = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise ModelError(
                f"tensor {unused[0]}{more} is unused by the architecture in {self.config.source}: "
                "check that the config belongs to these weights"
            )

    def _require_unchanged(self) -> None:
        for stamp in self._weights.stamps:
            stamp.require_unchanged()

    def _is_no_bias(self, name: str) -> bool:
        """Whether this is a bias of zeros, as AutoGPTQ wrote for layers that have none."""
        layer = name.removesuffix(".bias")
        return f"{layer}.weight" in self._used and not self._weights.vector(name).any()

    def _use(self, name: str) -> None:
        if not self.has(name):
            raise ModelError(
                f"tensor {name} is missing: check that the weights are complete, "
                f"and that the settings in {self.config.source} are theirs"
            )
        self._used.add(name)


def _require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ModelError(
            f"tensor {name} has shape {list(shape)} where the config implies {list(expected)}: "
            "check that the config belongs to these weights"
        )
