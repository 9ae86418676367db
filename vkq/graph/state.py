"""What a model keeps from one step to the next: the paged KV cache, and recurrent state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PAGE = 64  # positions in a page
# Heads that backends must take: an attention kernel has up to 64 threads of 8 elements for one.
HEAD_SIZES = range(8, 513, 8)
# And those of a gated delta rule: four threads hold a column of its state, in registers.
DELTA_HEAD_SIZES = range(16, 129, 16)
CONV_TAPS = range(2, 9)


@dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of one layer. Ops that hold the same object use the same memory."""

    kv_heads: int
    head_size: int
    window: int | None = None  # no reader sees more positions than this

    def head_bytes(self, bits: int) -> int:
        """The bytes of one head's key and value at one position."""
        return 4 * self.head_size if bits == 16 else 2 * (self.head_size + 4)


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """What one op remembers of a sequence. Unlike a KV cache, it cannot be cut back."""

    size: int  # floats in one slot


class StateSlots(NamedTuple):
    """Where a step finds one sequence's recurrent state, and where it leaves it.

    A run of rows from position 0 starts from zeros, whatever `source` holds.
    """

    source: int
    target: int
    spare: int  # the steps of `Runner.generate` write this and `target` in turn
    snapshot: int = 0  # also gets the state after `snapshot_at` tokens, unless that is 0
    snapshot_at: int = 0

    def following(self) -> "StateSlots":
        return StateSlots(self.target, self.spare, self.target)


@dataclass(frozen=True)
class CacheShape:
    """The size of every KV cache and recurrent state of a model."""

    sequences: int
    context: int  # most positions in one sequence
    pages: int  # in the pool that all sequences share
    bits: int = 16  # of a stored element: a float, or with 8 an integer under one scale a head
    extra_states: int = 0  # slots of recurrent state, beyond one for each sequence
    # Unless this is 0, a sliding layer has a ring for each sequence in place of the pool's pages.
    # It holds the window and this many positions more, which no step may exceed in rows.
    ring_rows: int = 0

    @staticmethod
    def for_engine(
        sequences: int, context: int, bits: int = 16, ring_rows: int = 0
    ) -> "CacheShape":
        """A whole context for each sequence, with a spare state and a snapshot.

        One more snapshot holds a prefix that several prompts share.
        """
        pages = sequences * -(-context // PAGE)
        return CacheShape(sequences, context, pages, bits, 2 * sequences + 1, ring_rows)

    @property
    def state_slots(self) -> int:
        return self.sequences + self.extra_states

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE)

    def ring_pages(self, cache: KVCache) -> int:
        """The pages of each sequence's ring, or 0 if the cache holds the whole context.

        Position p of sequence s lies in page s * ring_pages + p // PAGE % ring_pages.
        """
        pages = -(-(cache.window + self.ring_rows) // PAGE) if cache.window else 0
        return pages if self.ring_rows and pages < self.pages_per_sequence else 0

    def pages_of(self, cache: KVCache) -> int:
        return self.sequences * self.ring_pages(cache) or self.pages

    def ring_table(self, ring_pages: int) -> np.ndarray:
        """The page table of rings of this size, which never changes."""
        firsts = np.arange(self.sequences)[:, None] * ring_pages
        return (firsts + np.arange(self.pages_per_sequence) % ring_pages).astype(np.int32)
