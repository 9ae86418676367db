"""What each sequence of the KV cache holds, and where a new prompt finds most of itself."""

from collections.abc import Collection
from dataclasses import dataclass, field

from vkq.backends.base import PAGE, CacheShape
from vkq.engine.pages import Pages


@dataclass(eq=False)
class Slot:
    sequence: int
    tokens: list[int] = field(default_factory=list)  # the list of its latest user, which may grow
    length: int = 0  # how many of them are in the cache

    def shares(self, tokens: list[int]) -> int:
        """The length of the common prefix. The last token must run, to give logits."""
        limit, at = min(self.length, len(tokens) - 1), 0
        while at + PAGE <= limit and self.tokens[at : at + PAGE] == tokens[at : at + PAGE]:
            at += PAGE
        return next((i for i in range(at, limit) if self.tokens[i] != tokens[i]), limit)


class Slots:
    def __init__(self, shape: CacheShape) -> None:
        self.pages = Pages(shape)
        self._slots = [Slot(sequence) for sequence in range(shape.sequences)]  # least recent first

    def take(self, tokens: list[int], busy: Collection[Slot], reuse: bool = True) -> Slot:
        """A slot that is not busy, holding as much of `tokens` as any slot can give it."""
        shared = {slot: slot.shares(tokens) if reuse else 0 for slot in self._slots}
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
        length = self.pages.restart(slot.sequence, source.sequence, shared[source])
        slot.tokens, slot.length = tokens, length
        self._slots = [*(other for other in self._slots if other is not slot), slot]
        return slot

    def clear(self) -> None:
        for slot in self._slots:
            slot.length = 0
