"""What is on disk of the hub's models: their files in its cache, and vkq's note of each.

A note holds the repository's list of files. So a name such as owner/repo:Q4_K_M means the same
file with no network, whichever others have been downloaded.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vkq.checkpoints.hub_names import HubName
from vkq.files import atomic_write, cache_dir


def cached_files(name: HubName) -> dict[str, Path]:
    """The files of this revision in the hub's cache, whichever program downloaded them."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root, commit = Path(HF_HUB_CACHE, "models--" + name.repo.replace("/", "--")), name.revision
    with suppress(OSError):  # a commit has no ref
        commit = (root / "refs" / (name.revision or "main")).read_text()
    folder = root / "snapshots" / str(commit)
    return {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}


def write_note(name: HubName, files: list[str]) -> None:
    note = {"repo": name.repo, "revision": name.revision, "files": files}
    with suppress(OSError), atomic_write(note_path(name)) as file:  # it only saves a request
        file.write(json.dumps(note).encode())


def noted_files(name: HubName) -> list[str]:
    found = _read_note(note_path(name))
    return found[1] if found else []


def noted_names() -> Iterator[HubName]:
    """The revisions that vkq has downloaded from."""
    notes = map(_read_note, sorted((cache_dir() / "hub").glob("*.json")))
    return (note[0] for note in notes if note)


def note_path(name: HubName) -> Path:
    key = hashlib.sha256(ascii((name.repo, name.revision)).encode()).hexdigest()
    return cache_dir() / "hub" / f"{key[:32]}.json"


def _read_note(path: Path) -> tuple[HubName, list[str]] | None:
    try:
        note = json.loads(path.read_bytes())
        return HubName(str(note["repo"]), note["revision"]), list(map(str, note["files"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None
