"""Where vkq keeps what it has computed, and how it writes there."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

LOCK_ENDING = ".vkq-lock"
PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{32}\.partial")  # of a file that is being written


def cache_dir() -> Path:
    """`$VKQ_CACHE`, or the user's cache folder. It need not exist yet."""
    return Path(os.environ.get("VKQ_CACHE") or platformdirs.user_cache_dir("vkq")).expanduser()


def lock_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{LOCK_ENDING}")


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Keeps `path` from other threads and processes, or raises TimeoutError. Folders are made.

    The lock is a file beside it. The system frees it if the process is killed.
    """
    from filelock import FileLock  # slow to import, and most runs write nothing

    with FileLock(lock_path(path), timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, filelock removes it afterwards
                lock_path(path).unlink()


def is_locked(path: Path) -> bool:
    """Whether a lock on `path` is held, or cannot be tried. Its file is left as it is."""
    from filelock import FileLock

    if not lock_path(path).exists():
        return False
    try:
        with FileLock(lock_path(path), timeout=0):
            return False
    except OSError:
        return True


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` whole or not at all. Missing folders are made.

    Unless it is `durable`, nothing waits for the disk, so a power cut may leave it damaged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    with locked(partial):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_result(path: Path) -> AbstractContextManager[BinaryIO]:
    """Opens a file that the user named. A link, a pipe or a device is written to, not replaced."""
    if path.exists() and not path.is_file():
        return path.open("wb")
    return atomic_write(Path(os.path.realpath(path)))


def sweep(folder: Path) -> None:
    """Removes what killed runs left in the folder: locks that nobody holds, and partial files."""
    with suppress(OSError):
        for lock in list(folder.glob(f".?*{LOCK_ENDING}")):
            path = folder / lock.name[1:].removesuffix(LOCK_ENDING)
            with suppress(OSError), locked(path, timeout=0):
                if PARTIAL_NAME.fullmatch(path.name):
                    path.unlink()
