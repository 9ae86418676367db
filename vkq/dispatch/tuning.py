"""A kernel with its tile sizes, and the file that keeps the fastest that `vkq tune` found."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vkq.files import atomic_write, cache_dir, locked


@dataclass(frozen=True)
class KernelConfig:
    pipeline: str
    settings: tuple[tuple[str, int], ...]  # values for the pipeline's tunable constants

    @staticmethod
    def of(pipeline: str, **settings: int) -> "KernelConfig":
        return KernelConfig(pipeline, tuple(sorted(settings.items())))

    def __str__(self) -> str:
        return " ".join([self.pipeline, *(f"{key.lower()}={n}" for key, n in self.settings)])


# Further than this in rows, columns or tokens, an entry says less than the defaults' rules do.
_FARTHEST_RATIO = 4

Key = tuple[str, tuple[int, int, int]]  # a kind of product; its rows, columns and tokens

Tunable = Mapping[str, Sequence[int]]  # the values that each of a kernel's settings may take


class TuningCache:
    """The fastest configs on disk.

    A file that is damaged, or for other kernels, counts as empty.
    """

    def __init__(self, identity: str, digest: str, tunable: Callable[[str], Tunable]) -> None:
        self.path, self._digest = cache_dir() / "tuned" / f"{identity}.json", digest
        self._tunable = tunable
        self._entries = self._read()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def nearest(
        self, key: Key, suits: Callable[[KernelConfig, int], object]
    ) -> KernelConfig | None:
        """The nearest entry's config that suits.

        `suits` gets an entry's choice, and the tokens that it was found for.
        """
        kind, size = key
        near = []
        for (other_kind, other), config in self._entries.items():
            if other_kind == kind:
                gaps = [abs(math.log2(a / b)) for a, b in zip(size, other, strict=True)]
                if max(gaps) <= math.log2(_FARTHEST_RATIO) and suits(config, other[2]):
                    near.append((math.hypot(*gaps), config))
        return min(near, key=lambda entry: entry[0])[1] if near else None

    def store(self, key: Key, config: KernelConfig) -> None:
        with locked(self.path):  # another run may have stored entries of its own meanwhile
            self._entries = self._entries | self._read() | {key: config}
            entries = [
                {"kind": kind, "size": size, "pipeline": c.pipeline, "settings": dict(c.settings)}
                for (kind, size), c in self._entries.items()
            ]
            with atomic_write(self.path) as file:
                file.write(json.dumps({"shaders": self._digest, "entries": entries}).encode())

    def _read(self) -> dict[Key, KernelConfig]:
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["shaders"] == self._digest:
                return dict(_parse(entry, self._tunable) for entry in stored["entries"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
            pass
        return {}


def _parse(entry: dict[str, Any], tunable_of: Callable[[str], Tunable]) -> tuple[Key, KernelConfig]:
    rows, columns, tokens = (int(n) for n in entry["size"])
    settings = {name: int(value) for name, value in entry["settings"].items()}
    tunable = tunable_of(entry["pipeline"])
    if min(rows, columns, tokens) < 1 or settings.keys() != tunable.keys():
        raise ValueError(entry)
    if any(settings[name] not in values for name, values in tunable.items()):
        raise ValueError(entry)
    return (str(entry["kind"]), (rows, columns, tokens)), KernelConfig.of(
        entry["pipeline"], **settings
    )
