"""What each sequence of the KV cache holds, and where a new prompt finds most of itself."""

from collections.abc import Collection
from dataclasses import dataclass, field

from vkq.backends.base import PAGE, CacheShape
from vkq.engine.pages import Pages
from vkq.engine.rings import Rings
from vkq.engine.states import States

# In the next turn, a chat template may rewrite the end of a prompt, such as an empty thought.
_UNSETTLED_TAIL = 16


@dataclass(eq=False)
class Slot:
    sequence: int
    tokens: list[int] = field(default_factory=list)  # the list of its latest user, which may grow
    length: int = 0  # how many of them are in the cache
    snapshots: tuple[int, ...] = ()  # the lengths at which recurrent state is worth keeping

    def shares(self, tokens: list[int]) -> int:
        """The length of the common prefix. The last token must run, to give logits."""
        limit, at = min(self.length, len(tokens) - 1), 0
        while at + PAGE <= limit and self.tokens[at : at + PAGE] == tokens[at : at + PAGE]:
            at += PAGE
        return next((i for i in range(at, limit) if self.tokens[i] != tokens[i]), limit)

    def chunk(self, max_tokens: int) -> list[int]:
        """The next tokens to run. A step can take only one snapshot on its way."""
        ahead = [length for length in self.snapshots if length > self.length]
        return self.tokens[self.length : min([self.length + max_tokens, *ahead[1:]])]


class Slots:
    def __init__(
        self, shape: CacheShape, recurrent: bool = False, rings: Rings | None = None
    ) -> None:
        self.pages = Pages(shape)
        self.rings = rings
        self.states = States(shape.state_slots) if recurrent else None
        self._slots = [Slot(sequence) for sequence in range(shape.sequences)]  # least recent first

    def take(self, tokens: list[int], busy: Collection[Slot], reuse: bool = True) -> Slot:
        """A slot that is not busy, holding as much of `tokens` as any slot can give it."""
        shared = {slot: slot.shares(tokens) if reuse else 0 for slot in self._slots}
        if rings := self.rings:
            shared = {slot: n * rings.holds(slot.sequence, n) for slot, n in shared.items()}
        source = max(shared, key=shared.__getitem__)
        borrowed = shared[source] // PAGE * PAGE
        idle = [slot for slot in self._slots if slot not in busy]
        slot = max(idle, key=shared.__getitem__)
        # Going on in place overwrites the rest of another conversation. That is right only if it
        # loses less than a different slot, which can borrow only whole pages, would compute.
        if slot.length - shared[slot] > shared[slot] - borrowed:
            slot = min(idle, key=lambda slot: slot.length > 0)
        if shared[slot] >= borrowed:
            source = slot
        slot.length = 0
        slot.tokens, slot.snapshots = tokens, ()
        if self.states and reuse:
            # Where prompts part, and near this one's end. Only whole pages can be borrowed.
            near_end = max(len(tokens) - _UNSETTLED_TAIL, 0) // PAGE * PAGE
            slot.snapshots = tuple(sorted({borrowed, near_end} - {0}))
        self.resume_at(slot, shared[source], source)
        self._slots = [*(other for other in self._slots if other is not slot), slot]
        return slot

    def resume_at(self, slot: Slot, wanted: int, source: Slot | None = None) -> None:
        """Sets the slot's length to the most, up to `wanted`, that pages, states and rings hold."""
        slot.length = 0
        length = self.pages.restart(slot.sequence, (source or slot).sequence, wanted)
        while self.states and (held := self.states.longest(slot.tokens, length)) < length:
            length = self.pages.restart(slot.sequence, slot.sequence, held)
        if self.rings:
            lender = (source or slot).sequence
            if not self.rings.holds(lender, length):
                length = self.pages.restart(slot.sequence, slot.sequence, 0)
            self.rings.restart(slot.sequence, lender, length)
        slot.length = length

    def recover(self, slot: Slot) -> None:
        """Goes back to an earlier state, if an interrupted step lost the slot's own."""
        if self.states and self.states.longest(slot.tokens, slot.length) < slot.length:
            self.resume_at(slot, slot.length)

    def clear(self) -> None:
        for slot in self._slots:
            slot.length = 0
        if self.states:
            self.states.clear()
