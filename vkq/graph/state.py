"""What a model keeps from one step to the next: the paged KV cache."""

from dataclasses import dataclass

PAGE = 64  # positions in a page
# Heads that backends must take: an attention kernel has up to 64 threads of 8 elements for one.
HEAD_SIZES = range(8, 513, 8)


@dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of one layer. Ops that hold the same object use the same memory."""

    kv_heads: int
    head_size: int

    def head_bytes(self, bits: int) -> int:
        """The bytes of one head's key and value at one position."""
        return 4 * self.head_size if bits == 16 else 2 * (self.head_size + 4)


@dataclass(frozen=True)
class CacheShape:
    """The size of every KV cache of a model."""

    sequences: int
    context: int  # most positions in one sequence
    pages: int  # in the pool that all sequences share
    bits: int = 16  # of a stored element: a float, or with 8 an integer under one scale a head

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE)
