"""Runs a graph on the reference ops, over a paged KV cache."""

import logging
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from math import inf

import numpy as np

from vkq.backends.base import PAGE, CacheShape, Sampling, StateSlots, Step
from vkq.backends.host_memory import free_on_host
from vkq.backends.numpy.sampler import sample
from vkq.dispatch.speculation import Cycles, Speculation
from vkq.errors import DeviceMemoryError
from vkq.graph import functions, reference
from vkq.graph.graph import Block, Graph
from vkq.graph.ops import Attention, Embed, Recurrent, StoreKV
from vkq.graph.state import KVCache, RecurrentState
from vkq.weights.float_cache import FloatCache, unmapped

Caches = Mapping[KVCache, Mapping[str, np.ndarray]]  # "k" and "v", each [slots, width]
States = Mapping[RecurrentState, np.ndarray]  # [slots, size]
Recurrence = tuple[Recurrent, reference.Rule, tuple[np.ndarray, ...]]  # with its inputs


class _PagedContext(reference.Context):
    """A step whose keys and values go through the paged cache."""

    def __init__(
        self, step: Step, caches: Caches, states: States, shape: CacheShape, weights: FloatCache
    ) -> None:
        super().__init__(step.tokens, step.positions, weights)
        self._step, self._caches, self._states, self._shape = step, caches, states, shape
        self.slots = _slots(step, step.sequences, step.positions)
        self.kept: list[Recurrence] | None = None  # if a list, it gets all that `recur` is given

    def store(self, op: StoreKV, x: np.ndarray) -> np.ndarray:
        stored = self._caches[op.cache][op.part]
        heads = as_cached(functions.as_heads(x, op.cache.head_size), self._shape.bits)
        stored[_slots(self._step_for(op.cache), self._step.sequences, self.positions)] = (
            heads.reshape(x.shape)
        )
        return stored

    def attend(
        self, op: Attention, query: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        out, step = np.empty_like(query), self._step_for(op.cache)
        for sequence in set(step.sequences.tolist()):
            rows = np.flatnonzero(step.sequences == sequence)
            positions = step.positions[rows]
            oldest = max(int(positions.min()) - op.window + 1, 0) if op.window else 0
            slots = _slots_until(step, rows[positions.argmax()])[oldest:]
            out[rows] = functions.attend(
                op, query[rows], positions - oldest, keys[slots], values[slots]
            )
        return out

    def recur(self, op: Recurrent, rule: reference.Rule, *inputs: np.ndarray) -> np.ndarray:
        step, stored = self._step, self._states[op.state]
        if self.kept is not None:
            self.kept.append((op, rule, inputs))
        out = np.empty((len(step.tokens), op.out.width), np.float32)
        for sequence, rows in step.runs().items():
            slots, start = step.state_slots(sequence), step.positions[rows[0]]
            state = stored[slots.source].copy() if start else np.zeros_like(stored[0])
            early = slots.snapshot_at - start
            parts = [(rows, slots.target)]
            if 0 < early <= len(rows):
                parts = [(rows[:early], slots.snapshot), (rows[early:], slots.target)]
            for part, slot in parts:
                if part:
                    out[part] = rule(op, state, *(x[part] for x in inputs))
                stored[slot] = state
        return out

    def _step_for(self, cache: KVCache) -> Step:
        ring = self._shape.ring_pages(cache)
        return replace(self._step, page_table=self._shape.ring_table(ring)) if ring else self._step


class NumpyRunner:
    max_rows, max_sampled = 256, 64
    setup_seconds = 0.0

    _step: Step  # of the last `forward`
    _hidden: np.ndarray  # what that step left for the head

    def __init__(self, graph: Graph, shape: CacheShape, weights: FloatCache) -> None:
        self._graph, self._shape, self._weights = graph, shape, weights
        self.has_drafter = graph.drafter is not None
        # A slot is one position of one page. Keys and values are rounded to float16, as on a
        # device, but held as float32: converting them at every step would cost more than attention.
        slots = shape.pages * PAGE
        try:
            self._tokens = np.zeros(slots, np.int32)
            self._caches = {
                cache: {
                    part: np.zeros(
                        (PAGE * shape.pages_of(cache), cache.kv_heads * cache.head_size), np.float32
                    )
                    for part in "kv"
                }
                for cache in graph.caches
            }
            self._states = {
                state: np.zeros((shape.state_slots, state.size), np.float32)
                for state in graph.states
            }
        except MemoryError:
            raise DeviceMemoryError(
                f"no memory for a KV cache of {slots} positions: use a smaller context"
            ) from None

    def copy_weights(self) -> None:
        """Ends all reading of mapped files, which another program may overwrite or cut."""
        graph, floats = self._graph, self._weights
        every = [*(p for p, _ in graph.block_projections()), *graph.vocabulary_projections()]
        # A matrix with a float copy is never read again, unless rows are looked up in it.
        spared = {p.matrix for p in every if floats.cached(p.matrix) is not None}
        spared -= {op.table.matrix for op in graph.bodies.find(Embed)}
        if sum(p.matrix.nbytes for p in every if p.matrix not in spared) > (free_on_host() or inf):
            logging.getLogger("vkq").warning(
                "the weights do not fit in memory, so they are read from their files at every "
                "token: do not change those while the model runs"
            )
            return
        self._graph = graph.map_projections(
            lambda p: replace(
                p,
                matrix=p.matrix if p.matrix in spared else floats.copy_of(p.matrix),
                transform=unmapped(p.transform),
            )
        )

    def forward(self, step: Step) -> None:
        self._forward(step, self._context(step))

    def logits(self, rows: Sequence[int]) -> np.ndarray:
        rows, step = list(rows), self._step
        context = reference.Context(step.tokens[rows], step.positions[rows], self._weights)
        with np.errstate(all="ignore"):
            return reference.run(self._graph.head, context, self._hidden[rows])

    def generate(
        self, rows: Sequence[int], sampling: Sequence[Sampling], count: int
    ) -> Generator[list[int], None, None]:
        rows = list(rows)
        for remaining in reversed(range(count)):
            step = self._step
            tokens = [
                sample(logits, self._tokens[_slots_until(step, row)], settings)
                for row, logits, settings in zip(rows, self.logits(rows), sampling, strict=True)
            ]
            fed = np.array(tokens, np.int32).clip(0)  # one row's NOT_FINITE must not stop the rest
            yield tokens
            if remaining:
                self.forward(step.following(rows, fed))
                rows = list(range(len(rows)))

    def speculate(self, speculation: Speculation) -> Cycles:
        step, sampling = speculation.step, speculation.sampling
        while True:
            if speculation.drafts:
                step = self._with_drafts(step, speculation.drafts, sampling)
            context = self._context(step)
            context.kept = []
            self._forward(step, context)
            (drawn,) = self.generate(range(speculation.rows), [sampling] * speculation.rows, 1)
            tokens = speculation.accepted(step, drawn)
            if len(tokens) < len(drawn):
                replay = self._context(_run_of(step, step.tokens[: len(tokens)].tolist()))
                with np.errstate(all="ignore"):
                    for op, rule, inputs in context.kept:
                        replay.recur(op, rule, *(x[: len(tokens)] for x in inputs))
            yield tokens
            if not speculation.drafts:
                return
            step = step.following([len(tokens) - 1], np.array(tokens[-1:], np.int32).clip(0))

    def copy_rings(self, source: int, target: int) -> None:
        for cache in filter(self._shape.ring_pages, self._caches):
            for stored in self._caches[cache].values():
                rings = stored.reshape(self._shape.sequences, -1)
                rings[target] = rings[source]

    def close(self) -> None:
        self._caches.clear()
        self._states.clear()
        self._weights.clear()

    def _context(self, step: Step) -> _PagedContext:
        context = _PagedContext(step, self._caches, self._states, self._shape, self._weights)
        self._tokens[context.slots] = step.tokens
        return context

    @np.errstate(all="ignore")  # overflow reaches the logits, and is reported there
    def _forward(self, step: Step, context: _PagedContext) -> None:
        self._step, self._hidden = step, reference.run(self._graph.body, context)
        if drafter := self._graph.drafter:
            # It takes in every token that the model does, as far as its last cache or state.
            ops, link = drafter.graph.body.ops, drafter.from_model
            last = max(at for at, op in enumerate(ops) if isinstance(op, StoreKV | Recurrent))
            previous = reference.run(link, context, self._hidden) if link else None
            reference.run(Block(ops[: last + 1]), context, previous)

    @np.errstate(all="ignore")
    def _with_drafts(self, first: Step, count: int, sampling: Sampling) -> Step:
        """A step of one row, with the drafter's tokens after it."""
        drafter, step, tokens = self._graph.drafter, first, first.tokens.tolist()
        assert drafter is not None
        # The first link gives the hidden state that it holds, whatever it takes in.
        link, hidden = drafter.from_model, np.zeros((1, self._graph.hidden.width), np.float32)
        target = first.state_slots(int(first.sequences[0])).target
        in_place = {int(first.sequences[0]): StateSlots(target, target, target)}
        for _ in range(count):
            context = self._context(step)
            previous = reference.run(link, context, hidden) if link else None
            link, hidden = drafter.from_draft, reference.run(drafter.graph.body, context, previous)
            (logits,) = reference.run(drafter.graph.head, context, hidden)
            tokens.append(max(sample(logits, self._tokens[_slots_until(step, 0)], sampling), 0))
            step = replace(step.following([0], np.array(tokens[-1:], np.int32)), states=in_place)
        return _run_of(first, tokens)


def _run_of(step: Step, tokens: list[int]) -> Step:
    """A step of these tokens, which starts where this one does."""
    offsets = np.arange(len(tokens), dtype=np.int32)
    sequences, positions = step.sequences[:1].repeat(len(tokens)), step.positions[0] + offsets
    return replace(
        step, tokens=np.array(tokens, np.int32), sequences=sequences, positions=positions
    )


def as_cached(heads: np.ndarray, bits: int) -> np.ndarray:
    """Keys or values [..., head_size], as they come back from a cache of 16 or 8 bits."""
    halves = heads.astype(np.float16)
    if bits == 16:
        # A softmax would ignore a key whose infinity makes its score negative.
        return functions.nan_unless_finite(halves, halves)
    x = halves.astype(np.float32)
    step = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-20) / 127
    return (np.rint(x / step) * step).astype(np.float16)


def _slots_until(step: Step, row: int) -> np.ndarray:
    """The slots of this row's sequence, from its start to the row itself."""
    return _slots(step, step.sequences[row], np.arange(step.positions[row] + 1))


def _slots(step: Step, sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return step.page_table[sequences, positions // PAGE] * PAGE + positions % PAGE
