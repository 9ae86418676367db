"""How far back each sequence can go, when its sliding layers overwrite their oldest positions."""

import os
from collections.abc import Callable, Iterable

from vkq.backends.base import PAGE, Backend, CacheShape
from vkq.graph.state import KVCache


def ring_rows_of(backend: Backend) -> int:
    """The backend's `CacheShape.ring_rows`. A plugin that does not ask for rings gets none."""
    return 0 if os.environ.get("VKQ_SWA_FULL") == "1" else getattr(backend, "ring_rows", 0)


class Rings:
    """Counts how far each sequence has written.

    A count is raised before the device writes, so Ctrl-C can leave it too high but never too low.
    """

    def __init__(
        self, shape: CacheShape, caches: Iterable[KVCache], copy: Callable[[int, int], None]
    ) -> None:
        self._sizes = {(c.window, PAGE * shape.ring_pages(c)) for c in caches if c.window}
        self._copy, self._written = copy, [0] * shape.sequences

    def holds(self, sequence: int, length: int) -> bool:
        """Whether every window of the token after `length` others is still whole."""
        written = self._written[sequence]
        return all(
            max(length - window + 1, 0) >= written - size for window, size in self._sizes if size
        )

    def writing(self, sequence: int, length: int) -> None:
        self._written[sequence] = max(self._written[sequence], length)

    def restart(self, sequence: int, source: int, length: int) -> None:
        """Begins a sequence with positions that `source` holds. Rings are copied, never shared."""
        if length and source != sequence:
            self._copy(source, sequence)
        self._written[sequence] = self._written[source] if length else 0
