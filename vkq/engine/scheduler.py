"""The generation loop. Requests join and leave between steps, and prefill goes in chunks.

Ctrl-C may land between any two lines here, and the other requests must go on. So a request's phase
is never stored: it follows from its tokens, and from how many of them its slot holds.
"""

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from vkq.backends.base import NOT_FINITE, PAGE, CacheShape, Runner, Step
from vkq.dispatch.speculation import Speculation
from vkq.engine.cycle_policy import CyclePolicy, Odds
from vkq.engine.request import Request
from vkq.engine.rings import Rings
from vkq.engine.sampling import open_cycles, open_steps, score_rows
from vkq.engine.slots import Slot, Slots
from vkq.engine.speculation import DraftPolicy, Lookup, fixed_draft
from vkq.errors import Error, ModelError

NOT_FINITE_MESSAGE = (
    "the logits hold NaN or infinity: the weights are damaged, or an activation overflowed"
)
_MIN_CHUNK = 32  # a shorter prefill takes about as long as one of this many rows


@dataclass
class _Stream:
    """Open steps or cycles. Steady decoding stays in them, as the device then works ahead."""

    requests: list[Request]
    steps: Generator[list[int], None, None]
    count: int
    drafts: int = 0  # in each cycle of speculation, which yields several tokens of one request
    taken: int = 0


class Scheduler:
    """Chooses and runs each step. Any thread may `add`; the rest is for one thread at a time."""

    def __init__(
        self,
        runner: Runner,
        shape: CacheShape,
        recurrent: bool,
        rings: Rings | None,
        cycles: CyclePolicy,
    ) -> None:
        self.drafted = self.accepted = 0  # counts of tokens so far
        self.running: dict[Request, Slot] = {}
        self._runner, self._context = runner, shape.context
        self._slots = Slots(shape, recurrent, rings)
        self._sampled = min(runner.max_sampled, runner.max_rows)
        self.width = min(shape.sequences, self._sampled)
        self._waiting: list[Request] = []
        self._stream: _Stream | None = None
        self._prefilled = 0  # rows since the last decode step
        self._shortest_next = True  # whose turn it is, among the prompts
        self._drafts, self._cycles = DraftPolicy(), cycles  # for lookup, and for a drafter
        self._verified = False  # whether the last decode step verified a draft

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> bool:
        """Run one chunk of a prompt, or one decode step. Returns whether there was work to do."""
        try:
            return self._step()
        except BaseException as error:
            with suppress(Error):  # a lost device fails again
                self.stop()
            if isinstance(error, Error):
                self._fail(error)
            raise

    def stop(self) -> None:
        """Free the runner for other calls. What it computed ahead is beyond every slot's length."""
        if self._stream is not None:
            stream, self._stream = self._stream, None
            stream.steps.close()

    def reset(self) -> None:
        self.stop()
        self._slots.clear()

    def borrow(self, tokens: list[int]) -> Slot:
        """An empty slot for these tokens, until the next step."""
        self.stop()
        self._retire()
        if len(self.running) == self.width:
            self._evict(next(reversed(self.running)))
        return self._slots.take(tokens, self.running.values(), reuse=False)

    def fill(self, slot: Slot, max_tokens: int) -> None:
        """Run up to `max_tokens` of the slot's tokens that are not cached."""
        chunk = slot.chunk(max_tokens)
        self._forward({slot: chunk})
        slot.length += len(chunk)

    def clock(self) -> float:
        return time.perf_counter() - self._runner.setup_seconds

    def _step(self) -> bool:
        self._retire()
        decoding, filling = [], []
        for request, slot in self.running.items():
            if self._stream is None:
                self._slots.recover(slot)
            if request.paused:
                continue
            if slot.length == len(request.tokens) - 1:
                decoding.append(request)
            else:
                filling.append(request)
        if self._waiting and self._admit(filling):
            return self._step()
        chunk = max(self._runner.max_rows // 2, 1) if decoding else self._runner.max_rows
        if filling and (not decoding or self._prefilled < chunk):
            request = self._next_to_fill(filling)
            alone = not decoding and not self._waiting and len(filling) == 1
            self._prefill(request, chunk, alone)
        elif decoding:
            self._prefilled = 0
            self._decode(decoding, run_ahead=not filling)
        else:
            self.stop()
            return False
        return True

    def _next_to_fill(self, filling: list[Request]) -> Request:
        """The shortest prompt and the oldest take turns, so that neither holds the other up."""
        shortest = min(filling, key=lambda one: len(one.tokens) - self.running[one].length)
        if shortest is filling[0]:
            return shortest
        self._shortest_next = not self._shortest_next
        return filling[0] if self._shortest_next else shortest

    def _awaits_pages(self, request: Request, filling: list[Request]) -> bool:
        """Whether a prompt in prefill is about to cache a page that this one can share."""
        ends = ((one, (self.running[one].length // PAGE + 1) * PAGE) for one in filling)
        return not request.score_prompt and any(
            end < len(request.tokens) and request.tokens[:end] == one.tokens[:end]
            for one, end in ends
        )

    def _fail(self, error: Error) -> None:
        """Fails every request, so that nobody goes on waiting for a runner that has failed."""
        for request in (*self.running, *self._waiting):
            request.fail(error)
        self._slots.clear()

    def _retire(self) -> None:
        for request in [request for request in self.running if request.done]:
            del self.running[request]

    def _admit(self, filling: list[Request]) -> bool:
        """Give a slot to the first request that can use one. A paused one gives up its own."""
        paused = [request for request in self.running if request.paused]
        first, has_room = None, len(self.running) < self.width or paused
        for request in self._waiting.copy():
            if request.done or request in self.running:
                self._waiting.remove(request)
            elif has_room and first is None and not request.paused:
                first = None if self._awaits_pages(request, filling) else request
        if first is None:
            return False
        self.stop()
        if len(self.running) == self.width:
            self._evict(paused[0])
        slot = self._slots.take(first.tokens, self.running.values(), reuse=not first.score_prompt)
        if first.cached is None:
            first.cached = slot.length
        self.running[first] = slot
        self._waiting.remove(first)
        return True

    def _evict(self, request: Request) -> None:
        self._waiting.insert(0, request)
        del self.running[request]

    def _prefill(self, request: Request, max_tokens: int, alone: bool) -> None:
        """Runs one chunk as a step of its own: fast attention needs one run of one sequence."""
        slot = self.running[request]
        chunk = slot.chunk(max_tokens)
        self._prefilled += max(len(chunk), _MIN_CHUNK)
        self._forward({slot: chunk})
        if request.score_prompt and not self._score_prompt(request, slot.length, len(chunk)):
            self._append(request, NOT_FINITE)
        elif slot.length + len(chunk) < len(request.tokens):
            slot.length += len(chunk)
        else:
            self._sample([request], [len(chunk) - 1], run_ahead=alone and not request.odds)

    def _score_prompt(self, request: Request, start: int, rows: int) -> bool:
        """Scores the prompt's tokens that follow these rows. Returns whether all were finite."""
        following = request.tokens[start + 1 : start + 1 + rows]
        if (scores := score_rows(self._runner, following, request.logprobs or 0)) is None:
            return False
        request.scores.update(enumerate(scores, start + 1))
        request.score_prompt = start + rows < len(request.tokens) - 1
        return True

    def _decode(self, requests: list[Request], run_ahead: bool) -> None:
        """Runs one decode step. `run_ahead` queues the next, which is likely to be the same."""
        # In a batch the weights are read for several rows already, and drafts would delay the rest.
        alone = requests[0] if run_ahead and len(requests) == 1 else None
        if alone and not alone.has_begun:  # so a cached prompt is drafted for as a new one is
            self._decode_plainly(requests, run_ahead=not alone.odds)
        elif alone and alone.lookup:
            self._decode_by_lookup(alone, alone.lookup)
        elif alone and alone.odds:
            self._decode_by_drafter(alone, alone.odds)
        else:
            self._decode_plainly(requests, run_ahead)

    def _decode_plainly(self, requests: list[Request], run_ahead: bool = True) -> None:
        self._verified = False
        if self._is_steady(requests):
            self._collect()
        else:
            self._forward({self.running[request]: request.tokens[-1:] for request in requests})
            self._sample(requests, range(len(requests)), run_ahead)

    def _decode_by_lookup(self, request: Request, lookup: Lookup) -> None:
        room = min(request.end - len(request.tokens), self._sampled) if lookup.follow() else 0
        if not (request.repeatable or self._cycles.always):
            self._decode_by_timed_lookup(request, lookup, room)
        elif room and (draft := fixed_draft(lookup, room, self._cycles.always)):
            self._speculate(request, draft, 0)
        else:
            self._decode_plainly([request])

    def _decode_by_timed_lookup(self, request: Request, lookup: Lookup, room: int) -> None:
        steady, verified = self._is_steady([request]), self._verified
        draft, start = room and self._drafts.best_draft(lookup, room, steady), self.clock()
        if draft:
            self.stop()
            if steady:
                self._drafts.left(self.clock() - start)
            start = self.clock()
            self._speculate(request, draft, 0)
            self._drafts.verified(len(draft) + 1, self.clock() - start)
            self._verified = True
            return
        self._decode_plainly([request])
        if steady:
            self._drafts.stepped(self.clock() - start)
        elif verified:
            self._drafts.resumed(self.clock() - start)

    def _decode_by_drafter(self, request: Request, odds: Odds) -> None:
        position = len(request.tokens) - 1
        room = min(self._context - position, self._sampled)
        drafts = self._cycles.choose(odds, position, room, request.repeatable)
        steady, start = self._is_steady([request], drafts), self.clock()
        if steady:
            self._collect()
            self._cycles.took(position, drafts, self.clock() - start)
        elif drafts:
            self._speculate(request, [], drafts)
        else:
            self._decode_plainly([request])
        odds.score(drafts, max(len(request.tokens) - position - 2, 0))

    def _is_steady(self, requests: list[Request], drafts: int = 0) -> bool:
        stream = self._stream
        return stream is not None and (stream.requests, stream.drafts) == (requests, drafts)

    def _speculate(self, request: Request, draft: list[int], drafts: int) -> None:
        """Verifies a draft; or opens a stream of cycles, in which the drafter makes `drafts`."""
        step = self._plan({self.running[request]: [request.tokens[-1], *draft]}, only_first=True)
        speculation = Speculation(step, drafts, request.sampling, request.end, request.stop_ids)
        cycles, most = open_cycles(self._runner, speculation), self._context if drafts else 1
        self._stream = _Stream([request], cycles, most, drafts + len(draft))
        self._collect()

    def _plan(self, runs: Mapping[Slot, list[int]], only_first: bool = False) -> Step:
        """The step that runs each slot's tokens, from its length on.

        With `only_first`, no more than the first token of a run is sure to count.
        """
        self.stop()
        ends = {slot: slot.length + len(run) for slot, run in runs.items()}
        sure = {slot: slot.length + 1 for slot in runs} if only_first else ends
        if rings := self._slots.rings:
            for slot, end in ends.items():
                rings.writing(slot.sequence, end)
        sequences = np.array([slot.sequence for slot in runs], np.int32)
        return Step(
            np.concatenate(list(runs.values()), dtype=np.int32),
            sequences.repeat(list(map(len, runs.values()))),
            np.concatenate([np.arange(slot.length, ends[slot]) for slot in runs], dtype=np.int32),
            self._slots.pages.table,
            states.plan(sure, self.running.values()) if (states := self._slots.states) else None,
        )

    def _forward(self, runs: Mapping[Slot, list[int]]) -> None:
        self._runner.forward(self._plan(runs))
        if states := self._slots.states:
            states.ran()

    def _sample(self, requests: list[Request], rows: Sequence[int], run_ahead: bool) -> None:
        """Open a stream on these rows of the last forward, and take its first tokens."""
        self._stream = _Stream(requests, *open_steps(self._runner, requests, rows, run_ahead))
        self._collect()

    def _collect(self) -> None:
        stream, states = self._stream, self._slots.states
        assert stream is not None
        if states:
            states.decoding()
        if rings := self._slots.rings:
            for request in stream.requests:  # the runner may work a step or a cycle ahead
                ahead = 1 + 2 * stream.drafts
                rings.writing(self.running[request].sequence, len(request.tokens) + ahead)
        tokens, took_all = next(stream.steps), True
        if stream.drafts:
            took_all = self._accept(stream.requests[0], tokens, stream.drafts)
        else:
            for request, token in zip(stream.requests, tokens, strict=True):
                self._append(request, token)
        if states and took_all:
            states.decoded(stream.taken)
        stream.taken += 1
        if stream.taken == stream.count:
            self.stop()

    def _accept(self, request: Request, tokens: list[int], drafts: int) -> bool:
        """Appends a cycle's tokens. Returns whether the request lasted for them all."""
        self.drafted, request.drafted = self.drafted + drafts, request.drafted + drafts
        self._append(request, tokens[0])
        for token in tokens[1:]:
            if request.done:
                return False
            self.accepted, request.accepted = self.accepted + 1, request.accepted + 1
            self._append(request, token)
        return True

    def _append(self, request: Request, token: int) -> None:
        slot = self.running[request]
        if token == NOT_FINITE or request.error is not None:
            slot.length = 0  # so that no other prompt starts from these keys
            request.fail(ModelError(NOT_FINITE_MESSAGE))
            return
        if token in request.stop_ids:
            request.end = len(request.tokens) + 1
        request.tokens.append(token)
        request.has_begun = True
        slot.length = len(request.tokens) - 1
