"""Follows the host memory of a process. Only Linux gives this figure."""

import threading
import time
from contextlib import suppress
from pathlib import Path

_SAMPLE_SECONDS = 0.005


class HostMemory:
    """Samples RssAnon, of which the kernel keeps no peak, until it is closed.

    That leaves out mapped files, and lavapipe's device memory, which is one.
    """

    def __init__(self, pid: int) -> None:
        self._status, self._done = Path(f"/proc/{pid}/status"), threading.Event()
        self._samples: list[tuple[float, int]] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def peak(self, until: float) -> int | None:
        """The most bytes up to a `time.time()`, or None if there was no sample."""
        return max((size for when, size in self._samples if when <= until), default=None)

    def close(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        with suppress(OSError, IndexError):  # the process has ended, or this is not Linux
            while not self._done.wait(_SAMPLE_SECONDS):
                kibibytes = self._status.read_text().partition("RssAnon:")[2].split()[0]
                self._samples.append((time.time(), int(kibibytes) << 10))
