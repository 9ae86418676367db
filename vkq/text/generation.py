"""The settings for generation that a checkpoint gives, for a user who gives none."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_LARGEST = 1e30  # well inside float32
_RANGES = {
    "temperature": (0, _LARGEST),
    "top_k": (0, _LARGEST),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1 / _LARGEST, _LARGEST),
}

_log = logging.getLogger("vkq")


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Mapping[str, float] = field(default_factory=dict)  # by `generate`'s keywords
    stops: tuple[str, ...] = ()


def read_sampling(
    values: Mapping[str, Any], keys: Mapping[str, str], source: str
) -> dict[str, float]:
    """The sampling settings among a file's values. `keys` gives the file's key for each.

    A bad one is reported and left out: a default should not keep a model from opening.
    """
    sampling = {}
    for name, key in keys.items():
        value, (least, most) = values.get(key), _RANGES[name]
        if value is None:
            continue
        if name == "top_k" and value == -1:  # how llama.cpp and vLLM turn it off
            value = 0
        in_range = type(value) in (int, float) and least <= value <= most
        if not in_range or (name == "top_k" and value % 1):
            _log.warning("%s = %r in %s is not valid: using vkq's default", key, value, source)
        else:
            sampling[name] = int(value) if name == "top_k" else float(value)
    return sampling


def report_unapplied(
    values: Mapping[str, object], neutral: Mapping[str, object], source: str
) -> None:
    """Names the settings that vkq's sampler lacks. `neutral` has the value that turns each off."""
    if keys := [key for key, off in neutral.items() if values.get(key) not in (None, [], off)]:
        _log.warning("%s sets %s, which vkq does not apply", source, ", ".join(keys))
