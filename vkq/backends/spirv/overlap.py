"""The overlap settings of a Vulkan device: its defaults, or those that were found fastest."""

import json
from pathlib import Path

from vkq.backends.spirv.capabilities import Capabilities
from vkq.dispatch.overlap import ONE_AFTER_ANOTHER, OverlapConfig
from vkq.files import atomic_write, cache_dir

_TUNED = ("prefill_stagger", "decode_stagger", "prefetch_bytes")


def default_overlap(device: Capabilities) -> OverlapConfig:
    """A device's default overlap settings.

    The prefetch is known to pay only on a large GPU, most of which attention leaves idle.
    """
    return OverlapConfig(prefetch_bytes=2 << 20 if device.is_gpu and device.units >= 64 else 0)


def stored_overlap(identity: str, device: Capabilities) -> OverlapConfig:
    """What `vkq bench overlap --save` found fastest. A damaged file gives the defaults."""
    try:
        stored = json.loads(_path(identity).read_bytes())
        values = {name: stored[name] for name in _TUNED}
    except (OSError, ValueError, KeyError, TypeError):
        return default_overlap(device)
    sound = all(type(n) is int and ONE_AFTER_ANOTHER <= n < 1 << 30 for n in values.values())
    return OverlapConfig(**values) if sound else default_overlap(device)


def store_overlap(identity: str, overlap: OverlapConfig) -> None:
    with atomic_write(_path(identity)) as file:
        file.write(json.dumps({name: getattr(overlap, name) for name in _TUNED}).encode())


def _path(identity: str) -> Path:
    return cache_dir() / "tuned" / f"{identity}.overlap.json"
