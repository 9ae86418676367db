"""The output folder, which only ever holds a whole model, and the work in progress for it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vkq.checkpoints import saved
from vkq.checkpoints.reading import read_config
from vkq.errors import InputError, ModelError

_INSIDE = ".vkq-partial"
_MARK = "written-by-vkq"


class Output:
    """The output folder. Work goes beside a new one, but inside an old one: it may be a mount."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self.explained():
            self.folder = folder = folder.expanduser().resolve()
            self._is_new = not folder.exists()
            self.work = (
                folder.with_name(folder.name + _INSIDE) if self._is_new else folder / _INSIDE
            )
            if not (self._is_new or _may_write_into(folder)):
                raise InputError(
                    f"{folder} exists, and is neither empty nor a model that vkq wrote: "
                    "choose another folder"
                )
            if self.work.exists() and not (self.work / _MARK).exists() and any(self.work.iterdir()):
                raise InputError(f"{self.work} is in the way: move it, or choose another folder")

    def begin(self) -> None:
        with self.explained():
            self.work.mkdir(parents=True, exist_ok=True)
            (self.work / _MARK).touch()

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Gives a folder to write the model in. Files that others added to the output stay."""
        with self.explained():
            draft = self.work / "model"
            shutil.rmtree(draft, ignore_errors=True)
            yield draft
            if self._is_new:
                draft.rename(self.folder)
                return
            for name in saved.FILES:
                if (draft / name).exists():
                    (draft / name).replace(self.folder / name)
                else:
                    (self.folder / name).unlink(missing_ok=True)

    def end(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write {self.folder} ({error.strerror or error}): "
                "check the path and the free space, then run the same command again"
            ) from None


def _may_write_into(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    if not (folder / saved.CONFIG).exists():
        return (folder / _INSIDE / "model" / saved.CONFIG).exists() or all(
            entry.name == _INSIDE for entry in folder.iterdir()
        )
    try:
        return saved.is_saved(read_config(folder / saved.CONFIG))
    except ModelError:
        return False
