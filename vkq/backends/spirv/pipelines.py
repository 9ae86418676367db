"""The pipelines that ship with vkq: a TOML description and a SPIR-V module each."""

import hashlib
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from vkq.backends.spirv import reflection

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PACKAGE = Path(__file__).resolve().parents[2]
if (_PACKAGE / "data").is_dir():
    DESCRIPTIONS, MODULES = _PACKAGE / "data" / "pipelines", _PACKAGE / "data" / "spirv"
else:  # a checkout
    DESCRIPTIONS, MODULES = _PACKAGE.parent / "pipelines", _PACKAGE.parent / "shaders" / "spirv"

# SPIR-V opcodes and decorations
_NAME, _MEMBER_NAME, _CAPABILITY, _DECORATE = 5, 6, 17, 71
_SPEC_ID, _NON_WRITABLE, _BINDING = 1, 24, 33


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A SPIR-V module. Its names are read from it, so they cannot drift from the shader."""

    name: str
    tier: str
    features: frozenset[str]
    tunable: dict[str, list[int]]
    code: bytes
    constants: dict[str, int]  # specialization ids
    bindings: dict[str, int]
    written: frozenset[str]  # bindings that are not `readonly`
    push: tuple[str, ...]  # four bytes each
    capabilities: frozenset[int]  # as SPIR-V numbers them

    @cached_property
    def counted_axes(self) -> frozenset[int]:
        """The axes on which the shader reads the number of workgroups."""
        return reflection.counted_axes(self.code)


def pipeline_names() -> list[str]:
    return sorted(path.stem for path in DESCRIPTIONS.glob("*.toml"))


@cache
def modules_digest() -> str:
    modules = (path.read_bytes() for path in sorted(MODULES.glob("*.spv")))
    return hashlib.sha256(b"".join(modules)).hexdigest()


@cache
def pipeline(name: str) -> Pipeline:
    description = tomllib.loads((DESCRIPTIONS / f"{name}.toml").read_text(encoding="utf-8"))
    code = (MODULES / f"{name}.spv").read_bytes()
    names: dict[int, str] = {}
    members: dict[int, list[str]] = {}
    decorated: dict[int, dict[int, int]] = {_SPEC_ID: {}, _NON_WRITABLE: {}, _BINDING: {}}
    capabilities = set()
    for opcode, words in reflection.instructions(code):
        if opcode == _NAME:
            names[words[0]] = reflection.string(words[1:])
        elif opcode == _MEMBER_NAME:
            members.setdefault(words[0], []).append(reflection.string(words[2:]))
        elif opcode == _CAPABILITY:
            capabilities.add(words[0])
        elif opcode == _DECORATE and words[1] in decorated:
            decorated[words[1]][words[0]] = words[-1]
    bindings = decorated[_BINDING]
    return Pipeline(
        name=name,
        tier=description["tier"],
        features=frozenset(description["features"]),
        tunable=description.get("tunable", {}),
        code=code,
        constants={names[i]: number for i, number in decorated[_SPEC_ID].items() if i in names},
        bindings={names[i]: number for i, number in bindings.items()},
        written=frozenset(names[i] for i in bindings if i not in decorated[_NON_WRITABLE]),
        push=next((tuple(members[i]) for i in members if names[i] == "Push"), ()),
        capabilities=frozenset(capabilities),
    )
