"""How much memory the system has to spare."""

import math
from pathlib import Path

from vkq.variables import size_setting

_PINNABLE = 0.9  # of the available memory: the rest is for this process and the mapped file


def free_on_host() -> int | None:
    """The host's free bytes.

    They include swap, into which Android compresses other programs.
    """
    return _meminfo("MemAvailable", "SwapFree")


def pinnable_on_host() -> float:
    """The bytes that may be pinned for a device to read, or infinity if that is not known."""
    available = _meminfo("MemAvailable")
    return math.inf if available is None else int(_PINNABLE * available)


def device_memory_setting() -> int | None:
    """The bytes that VKQ_MEMORY_MB gives in place of a device's free memory."""
    return size_setting("VKQ_MEMORY_MB")


def _meminfo(*names: str) -> int | None:
    try:
        lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        return sum(int(lines[name].split()[0]) for name in names) << 10
    except (OSError, KeyError, ValueError):
        return None
