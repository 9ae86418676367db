"""How the independent work of a step shares waves. The order of waves never changes a result."""

import json
from dataclasses import dataclass
from pathlib import Path

from vkq.backends.spirv.capabilities import Capabilities
from vkq.files import atomic_write, cache_dir

ONE_AFTER_ANOTHER = -1  # as `stagger`


@dataclass(frozen=True)
class OverlapConfig:
    serial: bool = False  # a barrier after every dispatch
    chunk: int = 512  # most rows in one microbatch of a step
    # Least waves from the start of one microbatch to that of the next, which settles the kernels
    # that meet in a wave. Prefill and decode have one each.
    prefill_stagger: int = 9  # a layer, so that like kernels meet
    decode_stagger: int = 0
    prefetch_bytes: int = 0  # of the next weights, fetched beside each attention in decode


_TUNED = ("prefill_stagger", "decode_stagger", "prefetch_bytes")


def default_overlap(device: Capabilities) -> OverlapConfig:
    """The prefetch is known to pay only on a large GPU, most of which attention leaves idle."""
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


def store_overlap(identity: str, arrangement: OverlapConfig) -> None:
    with atomic_write(_path(identity)) as file:
        file.write(json.dumps({name: getattr(arrangement, name) for name in _TUNED}).encode())


def _path(identity: str) -> Path:
    return cache_dir() / "tuned" / f"{identity}.overlap.json"
