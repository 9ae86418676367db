"""The shape of the paged KV cache."""

from dataclasses import dataclass

PAGE = 64  # positions in a page


@dataclass(frozen=True)
class CacheShape:
    sequences: int
    context: int  # most positions in one sequence
    pages: int  # in the pool that all sequences share

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE)
