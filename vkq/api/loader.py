"""Loads a model, by its name, into an engine that runs it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing

from vkq.api.options import Options
from vkq.backends import open_backend
from vkq.checkpoints import Tokenizer
from vkq.engine.engine import Engine
from vkq.errors import ContextError, DeviceMemoryError, ModelError
from vkq.graph.graph import Graph
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import describe
from vkq.quantize.options import Progress

DEFAULT_CONTEXT = 4096

Messages = Sequence[Mapping[str, str]]


class Loader:
    """Loads in two halves, so that a prompt can be checked before the slow one, `start`."""

    engine: Engine  # these three come from `start`
    bits_per_weight: float
    modes: dict[str, float]

    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        self.options, self._closed = options, False
        # The backend opens first, as a download takes longer to fail.
        self.backend = open_backend(options.backend, options.device, options.profile)
        try:
            checkpoint = open_checkpoint(model)
            self._stored = build_graph(checkpoint)
            self._tokenizer, self._fingerprint = checkpoint.tokenizer, checkpoint.fingerprint
            self.context = _fit_context(options.context, self._stored.max_context)
            options.paired_layers(self._stored)  # a bad range is refused before quantizing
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
            graph = self.options.quantize(self._stored, self._fingerprint, progress)
            del self._stored  # lets go of the checkpoint's files
            self.bits_per_weight, self.modes = describe(graph)
            self.engine = self._open_engine(graph)
        except BaseException:
            self.close()
            raise
        return self.engine

    def _open_engine(self, graph: Graph) -> Engine:
        try:
            return self.options.open_engine(self.backend, graph, self.context)
        except DeviceMemoryError as error:
            if self.options.parallel > 1:  # there is a second cure
                error.args = (f"{error}. Or lower --parallel from {self.options.parallel}",)
            raise

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with closing(self.backend):
                if hasattr(self, "engine"):
                    self.engine.close()


def _fit_context(context: int | None, max_context: int) -> int:
    if context is not None and context > max_context:
        raise ContextError(context, max_context)
    return int(context or 0) or min(max_context, DEFAULT_CONTEXT)
