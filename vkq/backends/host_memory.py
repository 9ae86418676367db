"""How much memory the system has to spare."""

from pathlib import Path


def free_on_host() -> int | None:
    """The host's free bytes.

    They include swap, into which Android compresses other programs.
    """
    try:
        lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        return sum(int(lines[name].split()[0]) for name in ("MemAvailable", "SwapFree")) << 10
    except (OSError, KeyError, ValueError):
        return None
