"""Runs token ids through a graph on a backend, for one caller or many."""

import os
import threading
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np

from vkq.backends.base import Backend, CacheShape, DispatchOrder, Sampling
from vkq.dispatch.scores import ALTERNATIVES
from vkq.dispatch.speculation import Speculator
from vkq.engine import checks
from vkq.engine.cycle_policy import CyclePolicy, Odds, draft_cost
from vkq.engine.fair_lock import FairLock
from vkq.engine.guide import Guide
from vkq.engine.request import Request
from vkq.engine.rings import Rings, ring_rows_of
from vkq.engine.scheduler import NOT_FINITE_MESSAGE, Scheduler
from vkq.engine.speculation import Lookup
from vkq.errors import AFTER_FORK, DeviceError, InputError, ModelError
from vkq.graph.graph import Block, Graph
from vkq.graph.ops import Rope

Drafting = Literal["never", "while it pays", "always"]

_AHEAD = 16  # tokens that a request may get before its reader; then it pauses


class Engine:
    """Up to `sequences` requests run as one batch, and others wait. Any thread may call it.

    Drafts come from the graph's drafter, or else from prompt lookup.
    """

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        context: int,
        order: DispatchOrder = "overlap",
        sequences: int = 1,
        kv_bits: int = 16,
        drafting: Drafting = "while it pays",
    ) -> None:
        self.context = context
        self.vocabulary = graph.vocabulary
        recurrent = bool(graph.states)
        shape = CacheShape.for_engine(sequences, context, kv_bits, ring_rows_of(backend))
        self.runner = backend.load(_with_rope_for(graph, context), shape, order)
        rings = None
        if shape.ring_rows and any(map(shape.ring_pages, graph.caches)):
            rings = Rings(shape, graph.caches, cast(Any, self.runner).copy_rings)
        built_in, always = isinstance(self.runner, Speculator), drafting == "always"
        self._has_drafter = built_in and cast(Speculator, self.runner).has_drafter
        # A plugin's recurrent state could not go back to the last token that a draft got right.
        self._drafts = drafting != "never" and (built_in or not recurrent)
        cycles = CyclePolicy(draft_cost(graph) if self._has_drafter else 0.0, always)
        self.scheduler = Scheduler(self.runner, shape, recurrent, rings, cycles)
        self._lock = FairLock()
        self._closed = False
        self._process = os.getpid()

    def logits(self, ids: Sequence[int], first: int = 0) -> np.ndarray:
        """The logits from position `first` on, as float32 [len(ids) - first, vocabulary]."""
        tokens = self._prompt(ids)
        if not 0 <= first < len(tokens):
            raise InputError(f"first must be from 0 to {len(tokens) - 1}, not {first}")
        return self._lock.alone(lambda: self._logits(tokens, first))

    def generate(
        self, ids: Sequence[int], sampling: Sampling, count: int
    ) -> Generator[int, None, None]:
        """Up to `count` tokens that follow `ids`, each from a whole step: none is drafted."""
        return self.stream(self.request(ids, sampling, count))

    def request(
        self,
        ids: Sequence[int],
        sampling: Sampling,
        count: int,
        stop_ids: Collection[int] = (),
        logprobs: int | None = None,
        speculate: bool = False,
        guide: Guide | None = None,
        score_prompt: bool = False,
        repeatable: bool = False,
    ) -> Request:
        """A request for `stream`, or for `scheduler.add` and `step`. A full context ends it.

        If it is `repeatable`, no timing decides what is drafted, as that could tip a near-tie.
        """
        tokens = self._prompt(ids)
        if logprobs is not None:
            logprobs = min(logprobs, ALTERNATIVES, self.vocabulary)
        end = min(len(tokens) + count, self.context)
        request = Request(tokens, sampling, end, stop_ids, logprobs, None, guide, score_prompt)
        if speculate and self._drafts and logprobs is None and guide is None:
            request.repeatable = repeatable
            if self._has_drafter:
                request.odds = Odds()
            else:
                request.lookup = Lookup(tokens)
        return request

    def stream(self, request: Request) -> Generator[int, None, None]:
        """The request's new tokens. It joins the batch when the first is asked for."""
        tokens = request.tokens
        at = len(tokens)

        def served() -> bool:
            return at < len(tokens) or request.done or self._closed

        request.pause_at = at + _AHEAD
        try:
            self.scheduler.add(request)
            while True:
                while not served():
                    self.require_open()
                    self._lock.share(self.scheduler.step, served)
                self.require_open()
                if at == len(tokens):
                    break
                at += 1
                # The pause moves in strides, or a slow reader would rejoin the batch at each token.
                if len(tokens) - at < _AHEAD // 2:
                    request.pause_at = at + _AHEAD
                yield tokens[at - 1]
            if request.error is not None:
                raise request.error
        finally:
            request.cancel()

    def step(self) -> bool:
        """Runs one step, for a caller that reads requests itself. Returns whether it had work."""
        self.require_open()
        return self._lock.alone(self._step)

    def reset(self) -> None:
        """Forget what every sequence has cached."""
        self.require_open()
        self._lock.alone(self.scheduler.reset)

    def close(self) -> None:
        """Free the weights and the cache. The backend stays open."""
        if not self._closed:
            self._closed = True
            if not self._is_stranded():  # or it would free, or wait for, what the parent has
                self._lock.alone(self._close)

    def require_open(self) -> None:
        if self._closed:
            if threading.current_thread().daemon and not threading.main_thread().is_alive():
                raise SystemExit  # the program's exit closed it; this ends a thread quietly
            raise InputError("the model is closed: load it again")
        if self._is_stranded():
            raise DeviceError(f"this model was loaded before a fork: {AFTER_FORK}")

    def _is_stranded(self) -> bool:
        """Whether a fork has parted the engine from its GPU, or from a thread in mid-step."""
        if self._process == os.getpid():
            return False
        if getattr(self.runner, "is_inherited", False) or self._lock.is_held:
            return True
        self._process = os.getpid()
        return False

    def _prompt(self, ids: Sequence[int]) -> list[int]:
        self.require_open()
        tokens = checks.token_ids(ids, self.vocabulary)
        checks.prompt_length(len(tokens), self.context)
        return tokens

    def _step(self) -> bool:
        self.require_open()
        return self.scheduler.step()

    def _logits(self, tokens: list[int], first: int) -> np.ndarray:
        self.require_open()
        slot = self.scheduler.borrow(tokens)
        out = np.empty((len(tokens) - first, self.vocabulary), np.float32)
        while (start := slot.length) < len(tokens):
            self.require_open()
            self.scheduler.fill(slot, self.runner.max_rows)
            if slot.length > first:
                begin = max(start, first)
                logits = self.runner.logits(range(begin - start, slot.length - start))
                if not np.isfinite(logits).all():
                    slot.length = 0
                    raise ModelError(NOT_FINITE_MESSAGE)
                out[begin - first : slot.length - first] = logits
        return out

    def _close(self) -> None:
        try:
            self.scheduler.stop()
        finally:
            self.runner.close()


def _with_rope_for(graph: Graph, context: int) -> Graph:
    """Settles LongRoPE by the allocated context, so that cached keys never need turning again."""

    def settle(block: Block) -> Block:
        ropes = [op for op in block.find(Rope) if op.rotary.extended]
        return block.edited(
            {op: replace(op, rotary=op.rotary.for_context(context)) for op in ropes}
        )

    return graph.map_blocks(settle)
