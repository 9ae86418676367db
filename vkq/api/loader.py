"""From a model's name to an engine that runs it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import get_args

from vkq.api.options import Variant
from vkq.backends import open_backend
from vkq.backends.base import DispatchOrder
from vkq.checkpoints import Tokenizer, open_checkpoint
from vkq.engine import checks
from vkq.engine.engine import Engine
from vkq.errors import ContextError, DeviceError, InputError, ModelError
from vkq.graph.ops import Graph
from vkq.models import build_graph
from vkq.quantize import describe
from vkq.quantize.precision import Precision, Progress

DEFAULT_CONTEXT = 4096

Messages = Sequence[Mapping[str, str]]


class Loader:
    """Loading in two halves, so that a prompt can be checked before the slow one, `start`."""

    engine: Engine  # these three come from `start`
    bits_per_weight: float
    modes: dict[str, float]

    def __init__(
        self,
        model: str | os.PathLike[str],
        precision: Precision,
        backend: str = "auto",
        device: int | str | None = None,
        context: int | None = None,
        dispatch: DispatchOrder = "overlap",
        profile: str | None = None,
        parallel_layers: str | None = None,
        kv_bits: int = 16,
        parallel: int = 1,
        dense_precision: str | None = None,
    ) -> None:
        if dispatch not in get_args(DispatchOrder):
            raise InputError(f'dispatch must be "overlap" or "serial", not {dispatch!r}')
        if context is not None:
            context = checks.whole_number(context, "context", 1)
        self.precision = precision
        self._parallel = checks.parallel(parallel)
        self._dispatch = dispatch
        self._variant = Variant(parallel_layers, kv_bits, dense_precision)
        self._variant.check_backend(backend)
        self._closed = False
        # First, as a download takes longer to fail.
        self.backend = open_backend(backend, device, profile)
        try:
            checkpoint = open_checkpoint(model)
            self._stored = build_graph(checkpoint)
            self._tokenizer, self._fingerprint = checkpoint.tokenizer, checkpoint.fingerprint
            self.context = _fit_context(context, self._stored.max_context)
            self._variant.pairs(self._stored)  # a bad range is refused before quantizing
        except BaseException:
            self.close()
            raise

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError("this model has no tokenizer.json, so it takes token ids, not text")
        return self._tokenizer

    def encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return self.tokenizer.encode_chat(prompt)

    def start(self, progress: Progress | None = None) -> Engine:
        """Quantize if asked to, and put the weights on the device."""
        try:
            graph = self.precision.apply(self._stored, self._fingerprint, progress)
            del self._stored  # lets go of the checkpoint's files
            self.bits_per_weight, self.modes = describe(graph)
            graph = self._variant.apply(graph)
            self.engine = self._open_engine(graph)
        except BaseException:
            self.close()
            raise
        return self.engine

    def _open_engine(self, graph: Graph) -> Engine:
        try:
            return Engine(self.backend, graph, self.context, self._dispatch, self._parallel)
        except DeviceError as error:
            if self._parallel > 1 and "context" in str(error):  # there is a second cure
                error.args = (f"{error}. Or lower --parallel from {self._parallel}",)
            raise

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with closing(self.backend):
                if hasattr(self, "engine"):
                    self.engine.close()


def _fit_context(context: int | None, most: int) -> int:
    if context is not None and context > most:
        raise ContextError(context, most)
    return context or min(most, DEFAULT_CONTEXT)
