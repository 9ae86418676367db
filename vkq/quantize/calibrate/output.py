"""The output folder, which only ever holds a whole model, and the work in progress for it."""

import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vkq.checkpoints import saved
from vkq.checkpoints.reading import read_config
from vkq.checkpoints.safetensors.tokenizer_files import TOKENIZER_FILES
from vkq.errors import InputError, ModelError
from vkq.files import lock_path, locked

_WORK = ".vkq-partial"
_MARK = "written-by-vkq"
_FILE_ENDINGS = (".gguf", ".safetensors")
_OF_A_NEW_DISK = ("lost+found", "System Volume Information", "$RECYCLE.BIN")
_LOCK_SECONDS = 0.2  # a run that only sweeps the folder holds a free lock for an instant

_log = logging.getLogger(__name__)


class Output:
    """The output folder. Work goes beside a new one, but inside an old one: it may be a mount."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self.explained():
            self.folder = folder.expanduser().resolve()
            if folder.suffix.lower() in _FILE_ENDINGS and not self.folder.is_dir():
                raise InputError(
                    f"vkq quantize writes a folder in vkq's own format, not a {folder.suffix} "
                    f"file: use -o {folder.with_suffix('')}"
                )
            self._require_usable()
        self.work = self._beside = self.folder.parent / (self.folder.name + _WORK)

    @contextmanager
    def reserved(self, names: Collection[str]) -> Iterator[None]:
        """Keeps other runs out. Refuses if files of these names would replace a user's."""
        with ExitStack() as locks:
            with self.explained():
                # A run that began before the folder existed holds the lock beside it.
                if not self.folder.exists() or lock_path(self.folder).exists():
                    self._lock(self.folder, locks)
                self._require_usable()
                if self.folder.exists():
                    self._lock(self.folder / saved.CONFIG, locks)
                    self.work = self.folder / _WORK
                if self.work.exists() and not _is_ours(self.work) and any(self.work.iterdir()):
                    raise InputError(
                        f"{self.work} is in the way: move it, or choose another folder"
                    )
                if self.folder.exists() and (self._draft / saved.CONFIG).exists():
                    self._move_in()  # a run was stopped as it did so
                self._require_replaceable(names)
            yield

    def begin(self) -> None:
        with self.explained():
            self.work.mkdir(exist_ok=True)
            (self.work / _MARK).touch()

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Gives a folder to write the model in. Files that others added to the output stay."""
        with self.explained():
            shutil.rmtree(self._draft, ignore_errors=True)
            yield self._draft
            if self.folder.exists():
                self._require_usable()
                self._move_in()
            else:
                self._draft.rename(self.folder)
            if kept := sorted(set(filter(self._has, TOKENIZER_FILES)) - self._own_files()):
                _log.warning("%s keeps your %s, which the model uses", self.folder, ", ".join(kept))

    def end(self) -> None:
        for work in filter(_is_ours, (self.work, self._beside)):
            shutil.rmtree(work, ignore_errors=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write {self.folder} ({error.strerror or error}): "
                "check the path and the free space, then run the same command again"
            ) from None

    @property
    def _draft(self) -> Path:
        return self.work / "model"

    def _lock(self, path: Path, locks: ExitStack) -> None:
        try:
            locks.enter_context(locked(path, _LOCK_SECONDS))
        except TimeoutError:
            raise InputError(
                f"another run of vkq quantize is writing {self.folder}: "
                "wait for it, or choose another folder"
            ) from None

    def _move_in(self) -> None:
        """Moves the draft's files in. Its config goes last, as that makes a folder a model."""
        names = saved.listed_files(read_config(self._draft / saved.CONFIG))
        waiting = [name for name in names if (self._draft / name).exists()]
        self._require_replaceable(waiting)
        for name in self._own_files() - names:
            (self.folder / name).unlink(missing_ok=True)
        for name in sorted(waiting, key=lambda name: name == saved.CONFIG):
            (self._draft / name).replace(self.folder / name)

    def _has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def _own_files(self) -> set[str]:
        return saved.own_files(self.folder) if self._has(saved.CONFIG) else set()

    def _require_replaceable(self, names: Collection[str]) -> None:
        if others := sorted(set(filter(self._has, names)) - self._own_files()):
            raise InputError(
                f"{self.folder / others[0]} is not as vkq wrote it, and would be replaced: "
                f"move {'the folder' if others[0] == saved.CONFIG else 'it'} away, "
                "or choose another folder"
            )

    def _require_usable(self) -> None:
        if self.folder.exists() and not _may_write_into(self.folder):
            raise InputError(
                f"{self.folder} exists, and is neither empty nor a model that vkq wrote: "
                "choose another folder"
            )


def _is_ours(work: Path) -> bool:
    return (work / _MARK).exists()


def _may_write_into(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    if not (folder / saved.CONFIG).exists():
        return (folder / _WORK / "model" / saved.CONFIG).exists() or all(
            entry.name.startswith(".") or entry.name in _OF_A_NEW_DISK for entry in folder.iterdir()
        )
    try:
        return saved.is_saved(read_config(folder / saved.CONFIG))
    except ModelError:
        return False
