"""What vkq has stored on disk, and which of it is of no more use."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vkq.checkpoints import hub_cache
from vkq.checkpoints.gguf_choice import first_part_name, is_gguf, matching
from vkq.checkpoints.hub_names import HubName, parse_name
from vkq.errors import InputError, ModelError
from vkq.files import PARTIAL_NAME, cache_dir, is_locked, lock_path, sweep
from vkq.models import open_checkpoint
from vkq.quantize.cache import read_label
from vkq.quantize.rtn import METHOD_VERSION

DOWNLOAD, QUANTIZED, UNFINISHED = "download", "quantized", "unfinished"
_KEY, _DEVICE = r"[0-9a-f]{32}", r"(cuda|[0-9a-f]+-[0-9a-f]+)-[0-9a-f]+(-.*)?"
# The kind and the names of each folder's files. VKQ_CACHE may hold other things, which stay.
_FOLDERS = {
    "quantized": (QUANTIZED, rf"{_KEY}\.safetensors"),
    "calibration": ("calibration", rf"{_KEY}\.safetensors"),
    "tuned": ("tuning", rf"{_DEVICE}(\.overlap)?\.json"),
    "checked": ("self-tests", rf"{_DEVICE}\.json"),
    "pipelines": ("kernels", rf"{_DEVICE}\.bin"),
    "cuda": ("kernels", rf"\w+-{_KEY}\.cubin"),
}
_ABANDONED_SECONDS = 600  # since an unfinished file with no lock last grew


@dataclass(frozen=True)
class Entry:
    """Files that are listed, and removed, together."""

    model: str | None
    kind: str
    details: str
    size: int  # in bytes
    paths: tuple[Path, ...]


def entries() -> list[Entry]:
    """By model. Those that belong to no one model come last."""
    return sorted([*_downloads(), *_computed()], key=lambda e: (not e.model, e.model or "", e.kind))


def entries_of(model: str) -> list[Entry]:
    """Those of a model, by any of its names. A repository stands for all of its models."""
    path = str(Path(model).expanduser().resolve())
    stored = [entry for entry in entries() if entry.model]
    if found := [entry for entry in stored if entry.model in (model, path)]:
        return found
    wanted = parse_name(model)
    names = {entry: parse_name(str(entry.model)) for entry in stored}
    found = [entry for entry, name in names.items() if wanted and name and _means(wanted, name)]
    if not found:
        raise InputError(f"nothing is stored for {model}: `vkq cache list` shows what is")
    return found


def useless_entries() -> list[Entry]:
    """What a killed run left, and quantized copies that no model would find again."""

    @cache
    def fingerprint(source: str) -> str | None:
        try:
            return open_checkpoint(Path(source)).fingerprint  # a Path is never downloaded
        except ModelError:
            return None

    def is_useless(entry: Entry) -> bool:
        if entry.kind == UNFINISHED:
            return entry.details == "abandoned"
        if entry.kind != QUANTIZED:
            return False
        label = read_label(entry.paths[0])
        if label is None or label.version != METHOD_VERSION:
            return True
        return label.fingerprint != fingerprint(label.path)

    return list(filter(is_useless, _computed()))


def remove(chosen: Iterable[Entry]) -> list[Entry]:
    """Returns what it removed. Downloads stay, as other programs share the hub's cache."""
    own = [entry for entry in chosen if entry.kind != DOWNLOAD]
    for path in (path for entry in own for path in entry.paths):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot remove {path}: {error.strerror}") from None
    for folder in _FOLDERS:
        sweep(cache_dir() / folder)
    return own


def _means(wanted: HubName, name: HubName) -> bool:
    if wanted.repo != name.repo or wanted.revision not in (None, name.revision):
        return False
    return wanted.choice in ("", name.choice) or bool(matching([name.choice], wanted.choice))


def _downloads() -> Iterator[Entry]:
    for name in hub_cache.noted_names():
        models = defaultdict(list)
        for file, path in hub_cache.cached_files(name).items():
            models[first_part_name(file) if is_gguf(file) else ""].append(path)
        for choice, paths in models.items():
            yield _entry(str(HubName(name.repo, name.revision, choice)), DOWNLOAD, "", paths)


def _computed() -> Iterator[Entry]:
    groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for folder, (kind, pattern) in _FOLDERS.items():
        for path in sorted((cache_dir() / folder).glob("*")):
            if PARTIAL_NAME.fullmatch(path.name):
                groups[UNFINISHED, "abandoned" if _is_abandoned(path) else "recent"].append(path)
            elif not re.fullmatch(pattern, path.name):
                continue
            elif kind != QUANTIZED:
                groups[kind, ""].append(path)
            elif label := read_label(path):
                yield _entry(label.model, kind, label.details, [path])
            else:
                yield _entry(None, kind, "damaged, or from an older vkq", [path])
    yield from (_entry(None, kind, details, paths) for (kind, details), paths in groups.items())


def _is_abandoned(partial: Path) -> bool:
    if lock_path(partial).exists():
        return not is_locked(partial)
    return time.time() - _status(partial)[1] > _ABANDONED_SECONDS


def _entry(model: str | None, kind: str, details: str, paths: list[Path]) -> Entry:
    return Entry(model, kind, details, sum(_status(path)[0] for path in paths), tuple(paths))


def _status(path: Path) -> tuple[int, float]:
    """The size and the time of a file, which another process may just have renamed."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0, time.time()
    return status.st_size, status.st_mtime
