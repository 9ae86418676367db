"""Tells whether a file has been written to, with no need to read it."""

from dataclasses import dataclass
from pathlib import Path

from vkq.errors import ModelError


@dataclass(frozen=True)
class Stamp:
    """A file's state. It includes the time of the last change, which no tool can set back."""

    path: Path
    inode: tuple[int, int]
    state: tuple[int, int, int]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        state = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return cls(path.absolute(), (status.st_dev, status.st_ino), state)

    @property
    def key(self) -> bytes:
        """For fingerprints. It leaves out the inode, which some file systems make up anew."""
        return ascii((self.path.resolve(), self.state)).encode()

    def require_unchanged(self) -> None:
        """A file that was removed, or replaced by a rename, is still mapped as it was."""
        try:
            now = Stamp.of(self.path)
        except OSError:
            return
        if now.inode == self.inode and now.state != self.state:
            raise ModelError(f"{self.path} changed while vkq was reading it: start again")
