"""Runs a graph on the reference ops, over a paged KV cache."""

import logging
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from math import inf

import numpy as np

from vkq.backends.base import PAGE, CacheShape, Sampling, Step
from vkq.backends.host_memory import free_on_host
from vkq.backends.numpy.sampler import sample
from vkq.errors import DeviceMemoryError
from vkq.graph import functions, reference
from vkq.graph.graph import Graph
from vkq.graph.ops import Attention, Embed, Recurrent, StoreKV
from vkq.graph.state import KVCache, RecurrentState
from vkq.weights.float_cache import FloatCache, unmapped

Caches = Mapping[KVCache, Mapping[str, np.ndarray]]  # "k" and "v", each [slots, width]
States = Mapping[RecurrentState, np.ndarray]  # [slots, size]


class _PagedContext(reference.Context):
    """A step whose keys and values go through the paged cache."""

    def __init__(
        self, step: Step, caches: Caches, states: States, shape: CacheShape, weights: FloatCache
    ) -> None:
        super().__init__(step.tokens, step.positions, weights)
        self._step, self._caches, self._states, self._shape = step, caches, states, shape
        self.slots = _slots(step, step.sequences, step.positions)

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
        spared -= {op.table.matrix for op in graph.body.find(Embed)}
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
        self._step = step
        context = _PagedContext(step, self._caches, self._states, self._shape, self._weights)
        self._tokens[context.slots] = step.tokens
        with np.errstate(all="ignore"):  # overflow reaches the logits, and is reported there
            self._hidden = reference.run(self._graph.body, context)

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

    def copy_rings(self, source: int, target: int) -> None:
        for cache in filter(self._shape.ring_pages, self._caches):
            for stored in self._caches[cache].values():
                rings = stored.reshape(self._shape.sequences, -1)
                rings[target] = rings[source]

    def close(self) -> None:
        self._caches.clear()
        self._states.clear()
        self._weights.clear()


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
