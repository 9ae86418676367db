"""Loads a model, by its name, into an engine that runs it."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

from vkq.api.context import default_context, shortest_context
from vkq.api.drafting import open_drafter
from vkq.api.options import Options
from vkq.backends import instead_of, open_backend
from vkq.checkpoints import Tokenizer
from vkq.engine.engine import Engine
from vkq.engine.rings import ring_rows_of
from vkq.errors import ContextError, DeviceMemoryError, ModelError, UnsupportedOpError
from vkq.graph.graph import Graph
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import describe
from vkq.quantize.options import Progress
from vkq.text.turn import ChatOptions, Turn

Messages = Sequence[Mapping[str, Any]]

_ANSWER_TOKENS = 1024


class Loader:
    """Loads in two halves, so that a prompt can be checked before the slow one, `start`.

    Until then, a default `context` is an upper bound.
    """

    engine: Engine  # these three come from `start`
    bits_per_weight: float
    modes: dict[str, float]

    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        self.options, self._closed, self._process = options, False, os.getpid()
        # The backend opens first, as a download takes longer to fail.
        self.backend = open_backend(options.backend, options.device, options.profile)
        try:
            self._checkpoint = checkpoint = open_checkpoint(model)
            self._stored = build_graph(checkpoint)
            self._tokenizer, self._fingerprint = checkpoint.tokenizer, checkpoint.fingerprint
            self._drafter = open_drafter(options.draft, checkpoint, self._stored, self.backend)
            self.has_drafter = self._drafter is not None
            whole = self._drafter.joined(self._stored) if self._drafter else self._stored
            self._origin, self.max_context = checkpoint.origin, whole.max_context
            self._shortest = int(options.context or shortest_context(whole))
            may_shrink = any(v is not None for v in (options.bits, options.mode, options.head_bits))
            self.context = self._fit_context(whole, with_weights=not may_shrink)
            options.paired_layers(self._stored)  # a bad range is refused before quantizing
        except BaseException:
            self.close()
            raise

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError("this model has no tokenizer.json, so it takes token ids, not text")
        return self._tokenizer

    def encode(
        self, prompt: str | Messages, think: bool | str | None = None, limit: int | None = None
    ) -> list[int]:
        """A prompt that is far over `limit` tokens is refused before it is all tokenized."""
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, limit)
        return Turn(self.tokenizer, prompt, ChatOptions(think), limit).ids

    def make_room(self, prompt_tokens: int) -> None:
        """Keeps a default context long enough for a prompt and its answer, if the model allows."""
        if self.options.context is None and self._shortest <= prompt_tokens <= self.max_context:
            self._shortest = min(prompt_tokens + _ANSWER_TOKENS, self.max_context)
            self.context = max(self.context, self._shortest)

    def start(self, progress: Progress | None = None) -> Engine:
        """Quantize if asked to, and put the weights on the device."""
        checkpoint = self._checkpoint
        try:
            with checkpoint.watched():
                progress = checkpoint.watching(progress or (lambda done, total: None))
                graph = self.options.quantize(
                    self._stored, self._fingerprint, progress, self._origin
                )
                self.bits_per_weight, self.modes = describe(graph)
                if self._drafter:
                    graph = self._drafter.quantized(graph, self.options, progress).joined(graph)
                fitting = self._fit_context(graph, with_weights=True)
                self.context = max(min(self.context, fitting), self._shortest)
                self.engine = self._open_anywhere(graph)
                # A GPU has its copy by now. The files may be overwritten while the model runs.
                getattr(self.engine.runner, "copy_weights", lambda: None)()
            del self._stored, self._checkpoint, self._drafter  # lets go of the checkpoints' files
        except BaseException:
            self.close()
            raise
        return self.engine

    def _fit_context(self, graph: Graph, with_weights: bool) -> int:
        options = self.options
        if options.context is None:
            free = getattr(self.backend, "free_bytes", lambda: 0)()  # a backend need not know
            sizes = int(options.parallel), int(options.kv_bits)
            return default_context(
                graph, free, *sizes, with_weights=with_weights, ring_rows=ring_rows_of(self.backend)
            )
        if options.context > graph.max_context:
            raise ContextError(options.context, graph.max_context)
        return int(options.context)

    def _open_anywhere(self, graph: Graph) -> Engine:
        """Under `auto`, a model that CUDA has no kernel for runs on the next backend."""
        try:
            return self._open_engine(graph)
        except UnsupportedOpError as error:
            name, device = self.options.backend, self.options.device
            if name != "auto" or not (other := instead_of(self.backend.name, device, error)):
                raise
        self.backend.close()
        self.backend = open_backend(other, device)
        return self._open_engine(graph)

    def _open_engine(self, graph: Graph) -> Engine:
        while self.context > self._shortest:
            # The free memory may not all be there, or a buffer may be too large to bind.
            with suppress(DeviceMemoryError):
                return self.options.open_engine(self.backend, graph, self.context)
            self.context = max(self.context // 2, self._shortest)
        try:
            return self.options.open_engine(self.backend, graph, self.context)
        except DeviceMemoryError as error:
            if not (graph.drafter and self.options.draft == "auto"):
                if self.options.parallel > 1:  # there is a second cure
                    error.args = (f"{error}. Or lower --parallel from {self.options.parallel}",)
                raise
        engine = self._open_engine(replace(graph, drafter=None))
        logging.getLogger("vkq").warning("the MTP head is left out, as there is no room for it")
        return engine

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            # In a forked child, the device is still the parent's.
            with closing(self.backend) if self._process == os.getpid() else nullcontext():
                if hasattr(self, "engine"):
                    self.engine.close()
