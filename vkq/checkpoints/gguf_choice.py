"""Chooses one GGUF model among the files of a folder or a repository, by their names."""

import re
from collections.abc import Iterable

from vkq.errors import ModelError

_PART = re.compile(r"-\d{5}(-of-\d{5})(?=\.gguf$)", re.ASCII | re.IGNORECASE)
# Files that are published beside a model: a vision projector, an importance matrix, a draft head,
# and what macOS leaves on other file systems.
_COMPANION = re.compile(r"mmproj|(^|[-._])imatrix\.gguf$|^imatrix|^mtp-|^\._", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def first_part_name(name: str) -> str:
    return _PART.sub(r"-00001\1", name)


def gguf_models(files: Iterable[str]) -> list[str]:
    """A file for each model: of a split model, its first part."""
    names = {first_part_name(name) for name in files if is_gguf(name)}
    return sorted(name for name in names if not _COMPANION.search(name.rpartition("/")[2]))


def matching(models: list[str], choice: str) -> list[str]:
    """The models that a file's name, a folder or a type such as Q4_K_M may mean, in any case."""
    word = re.escape(choice)
    patterns = [
        rf"^{word}(\.gguf)?$",
        rf"(^|[-._/])(?<!UD-){word}\.gguf$",  # Unsloth's UD-Q4_K_M may lie beside a plain one
        rf"(^|[-._/]){word}[-./]",
    ]
    for pattern in patterns:
        if found := [m for m in models if re.search(pattern, _PART.sub("", m), re.IGNORECASE)]:
            return found
    return []


def choose_gguf(files: Iterable[str], choice: str, where: str, prefix: str) -> str:
    """The one model that `choice` leaves. `prefix` turns a file's name into a model's."""
    models = gguf_models(files)
    if not models:
        raise ModelError(f"{where} has no GGUF model: leave out :{choice}, or use its GGUF version")
    found = matching(models, choice) if choice else models
    if len(found) == 1:
        return found[0]
    fault = f"{len(found)} GGUF models" if found else "no GGUF model"
    named = f" that match{'' if found else 'es'} {choice}" if choice else ""
    listing = "".join(f"\n  {prefix}{name}" for name in found or models)
    raise ModelError(f"{where} has {fault}{named}. Give one of:{listing}")
