"""A runner whose next token is a function of all that a row sees through the page table.

So any wrong page, position or stale key changes its output. It works one step ahead, as a GPU does,
and keeps a clock of its own, so that tests of speculation's choices need no real timings. With
`recurrent`, each slot of state is the list of tokens that made it, and must match the pages. With
`window`, a ring holds each position and its token, and each row's window must match them too.
"""

import zlib
from types import SimpleNamespace

import numpy as np

from vkq.backends.base import PAGE
from vkq.engine import Engine
from vkq.graph.state import KVCache

VOCABULARY = 1000


def scramble(history, seed):
    return zlib.crc32(np.array(history, np.int32).tobytes(), seed) % VOCABULARY


def continuation(rule, prompt, seed, count):
    """The oracle: no cache, no batch and no drafts."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(rule(tokens, seed))
    return tokens[len(prompt) :]


class ToyRunner:
    setup_seconds = 0.0

    def __init__(self, shape, rule, cost, max_rows, head_rows, recurrent, caches):
        self.rule, self.cost, self.max_rows = rule, cost, max_rows
        self.max_sampled = head_rows
        self.now, self.restarts, self.steps = 0.0, 0, []
        self._memory = np.full(shape.pages * PAGE, -1)
        self._context, self._generating = shape.context, False
        self._states = [None] * shape.state_slots if recurrent else None
        sizes = {cache.window: PAGE * shape.ring_pages(cache) for cache in caches}
        self._rings = {window: np.full((shape.sequences, n, 2), -1) for window, n in sizes.items()}

    def forward(self, step):
        assert not self._generating and len(step.tokens) <= self.max_rows
        self.restarts += 1
        self.now += 0.4
        self._run(step)

    def logits(self, rows):
        assert not self._generating
        return np.zeros((len(rows), VOCABULARY), np.float32)

    def generate(self, rows, sampling, count):
        assert not self._generating and len(rows) <= self.max_sampled
        rows, self._generating = list(rows), True
        try:
            for left in reversed(range(count)):
                step = self.steps[-1]
                tokens = [
                    self.rule(self._memory[self._places(step, row)].tolist(), own.seed)
                    for row, own in zip(rows, sampling, strict=True)
                ]
                if left:
                    self._run(step.following(rows, np.array(tokens)))
                    rows = list(range(len(rows)))
                yield tokens
        finally:
            self._generating = False

    def copy_rings(self, source, target):
        assert not self._generating
        for rings in self._rings.values():
            rings[target] = rings[source]

    def close(self):
        assert not self._generating

    def _run(self, step):
        assert step.positions.max() < self._context
        pages = step.page_table[step.sequences, step.positions // PAGE]
        self._memory[pages * PAGE + step.positions % PAGE] = step.tokens
        for window, rings in self._rings.items():
            self._turn_rings(step, window, rings)
        if self._states is not None:
            self._advance_states(step)
        self.steps.append(step)
        self.now += self.cost(len(step.tokens))

    def _turn_rings(self, step, window, rings):
        """All rows write before any reads."""
        size = rings.shape[1]
        rings[step.sequences, step.positions % size] = np.c_[step.positions, step.tokens]
        for sequence in set(step.sequences.tolist()):
            rows = np.flatnonzero(step.sequences == sequence)
            seen = np.arange(
                max(step.positions[rows[0]] - window + 1, 0), step.positions[rows[-1]] + 1
            )
            tokens = self._memory[self._places(step, rows[-1])[seen]]
            assert (rings[sequence, seen % size] == np.c_[seen, tokens]).all()

    def _advance_states(self, step):
        """A device runs sequences in any order, so none may write what another reads or writes."""
        plans = {sequence: step.state_slots(sequence) for sequence in set(step.sequences.tolist())}
        written = [own.target for own in plans.values()]
        written += [own.snapshot for own in plans.values() if own.snapshot_at]
        assert len(set(written)) == len(written)
        for sequence, own in plans.items():
            rows = np.flatnonzero(step.sequences == sequence)
            resumes = step.positions[rows[0]] > 0
            assert not (resumes and own.source in written)
            state = [*(self._states[own.source] if resumes else []), *step.tokens[rows].tolist()]
            assert state == self._memory[self._places(step, rows[-1])].tolist()
            self._states[own.target] = None  # as an interrupted step leaves it
            if own.snapshot_at:
                self._states[own.snapshot] = state[: own.snapshot_at]
            self._states[own.target] = state

    def _places(self, step, row):
        positions = np.arange(step.positions[row] + 1)
        return step.page_table[step.sequences[row], positions // PAGE] * PAGE + positions % PAGE


def toy_engine(
    sequences,
    rule=scramble,
    cost=lambda rows: 1,
    context=400,
    max_rows=64,
    heads=64,
    recurrent=False,
    window=None,
):
    caches = [KVCache(1, 8, window)] if window else []
    backend = SimpleNamespace(
        load=lambda _, shape, __: ToyRunner(shape, rule, cost, max_rows, heads, recurrent, caches),
        ring_rows=max_rows,
    )
    graph = SimpleNamespace(  # it has no ops
        vocabulary=VOCABULARY,
        states=[None] * recurrent,
        caches=caches,
        map_blocks=lambda change: graph,
    )
    engine = Engine(backend, graph, context, sequences=sequences)
    engine.scheduler.clock = lambda: engine.runner.now
    return engine
