"""The winners that `vkq tune` found, kept for each device and driver."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.pipelines import modules_digest, pipeline
from vkq.backends.spirv.tiles import KernelConfig, MatmulProblem, default_config, launch
from vkq.files import atomic_write, cache_dir

# Further than this in rows, columns or tokens, an entry says less than the defaults' rules do.
_FARTHEST_RATIO = 4

Key = tuple[str, tuple[int, int, int]]  # a kind of product; its rows, columns and tokens
Tunable = Mapping[str, Sequence[int]]  # the values that each of a kernel's settings may take


class TuningCache:
    """A file that is damaged, or that was made for other kernels, counts as empty."""

    def __init__(self, identity: str, digest: str, tunable: Callable[[str], Tunable]) -> None:
        self.path, self._digest = cache_dir() / "tuned" / f"{identity}.json", digest
        self._entries: dict[Key, KernelConfig] = {}
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["shaders"] == digest:
                self._entries = dict(_parse(entry, tunable) for entry in stored["entries"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
            pass

    def nearest(
        self, key: Key, suits: Callable[[KernelConfig, int], object]
    ) -> KernelConfig | None:
        """`suits` gets an entry's choice, and the tokens that it was found for."""
        kind, size = key
        near = []
        for (other_kind, other), config in self._entries.items():
            if other_kind == kind:
                gaps = [abs(math.log2(a / b)) for a, b in zip(size, other, strict=True)]
                if max(gaps) <= math.log2(_FARTHEST_RATIO) and suits(config, other[2]):
                    near.append((math.hypot(*gaps), config))
        return min(near, key=lambda entry: entry[0])[1] if near else None

    def store(self, key: Key, config: KernelConfig) -> None:
        self._entries[key] = config
        entries = [
            {"kind": kind, "size": size, "pipeline": one.pipeline, "settings": dict(one.settings)}
            for (kind, size), one in self._entries.items()
        ]
        with atomic_write(self.path) as file:
            file.write(json.dumps({"shaders": self._digest, "entries": entries}).encode())


class TunedConfigs(TuningCache):
    """Those among the SPIR-V kernels."""

    def __init__(self, identity: str) -> None:
        super().__init__(identity, modules_digest(), lambda name: pipeline(name).tunable)

    def choose(self, problem: MatmulProblem, device: Capabilities) -> KernelConfig:
        """The nearest entry of the product's kind that can run here, or else the default."""
        key, default = _key(problem), default_config(problem, device)

        def suits(config: KernelConfig, tokens: int) -> object:
            # Another batch says nothing of the best pipeline.
            known = tokens == problem.tokens or config.pipeline == default.pipeline
            return known and launch(config, problem, device)

        return self.nearest(key, suits) or default

    def remember(self, problem: MatmulProblem, config: KernelConfig) -> None:
        self.store(_key(problem), config)


def _key(problem: MatmulProblem) -> Key:
    form = problem.format
    kind = (
        f"mode {form.mode}/{form.max_planes}, group {form.group}, activations {problem.act_planes}"
    )
    if form.high_bits:
        kind += f", {form.span_highs} of {form.span} at {form.high_bits} bits"
    kind += ", fusable" * problem.can_fuse_input
    return kind, (problem.rows, form.columns, problem.tokens)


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
