"""What each slot of recurrent state holds. The numbers are on the device.

A state is known by the tokens that made it, so any sequence that begins with those can read it. A
slot is marked empty before the device writes it, so Ctrl-C can lose a state but not mislabel one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol, TypeVar

from vkq.backends.base import StateSlots


class Text(Protocol):
    """A sequence of which `length` tokens have run."""

    sequence: int
    tokens: list[int]
    length: int
    snapshots: tuple[int, ...]  # the lengths at which its state is worth keeping


T = TypeVar("T", bound=Text)


@dataclass(eq=False)
class _State:
    index: int
    tokens: list[int] = field(default_factory=list)  # may grow, but its start never changes
    length: int = 0  # how many of them made the state; 0 for an empty slot
    used: int = 0  # when; the slot with the least is overwritten first

    def begins(self, tokens: list[int]) -> bool:
        return self.tokens is tokens or self.tokens[: self.length] == tokens[: self.length]


class States:
    def __init__(self, slots: int) -> None:
        self._states = [_State(index) for index in range(slots)]
        self._clock = count(1)
        self._step: list[tuple[Text, StateSlots, int]] = []  # the last plan, and each run's end

    def longest(self, tokens: list[int], limit: int) -> int:
        """The most of these tokens, up to `limit`, whose state a slot holds."""
        held = sorted((s for s in self._states if s.length <= limit), key=lambda s: -s.length)
        return next((state.length for state in held if state.begins(tokens)), 0)

    def plan(self, ends: Mapping[T, int], running: Collection[T]) -> dict[int, StateSlots]:
        """Chooses slots for a step that takes each text to a length. Other texts keep theirs."""
        sources = {text: self._current(text) for text in ends}
        for text, source in sources.items():
            if source:
                source.used = next(self._clock) if text.length in text.snapshots else 0
        waiting = {self._current(text) for text in running if text not in ends}
        free = sorted((s for s in self._states if s not in waiting), key=lambda s: s.used)
        unread = [state for state in free if state not in sources.values()]

        def overwrite() -> int:
            state = unread.pop(0)
            free.remove(state)
            state.length = state.used = 0
            return state.index

        written = {}
        for text, end in ends.items():
            at = next((n for n in text.snapshots if text.length < n < end), 0)
            written[text] = overwrite(), overwrite() if at else 0, at
        self._step = []
        for (text, source), spare in zip(sources.items(), free, strict=False):
            if text.length and not source:
                raise RuntimeError(f"no state for position {text.length}: call resume_at first")
            target, *snapshot = written[text]
            slots = StateSlots(source.index if source else target, target, spare.index, *snapshot)
            self._step.append((text, slots, ends[text]))
        return {text.sequence: slots for text, slots, _ in self._step}

    def ran(self) -> None:
        """Notes that the planned step has run."""
        for text, slots, end in self._step:
            if slots.snapshot_at:
                self._hold(slots.snapshot, text.tokens, slots.snapshot_at)
            self._hold(slots.target, text.tokens, end)

    def decoding(self) -> None:
        """Notes that the runner is about to feed tokens back, and write each pair of slots."""
        for _, slots, _ in self._step:
            for index in slots.target, slots.spare:
                self._states[index].length = self._states[index].used = 0

    def decoded(self, earlier: int) -> None:
        """Notes which slot of each pair gave the latest token, after so many earlier steps.

        The other may be a step ahead.
        """
        for text, slots, end in self._step:
            if text.length >= end:
                index = slots.spare if earlier % 2 else slots.target
                self._hold(index, text.tokens, text.length)

    def clear(self) -> None:
        for state in self._states:
            state.length = state.used = 0

    def _current(self, text: Text) -> _State | None:
        """The newest of equals, so that a result does not depend on what ran before."""
        if not text.length:
            return None
        held = (s for s in self._states if s.length == text.length and s.begins(text.tokens))
        return max(held, key=lambda state: state.used, default=None)

    def _hold(self, index: int, tokens: list[int], length: int) -> None:
        state = self._states[index]
        state.tokens, state.used = tokens, next(self._clock)
        state.length = length
