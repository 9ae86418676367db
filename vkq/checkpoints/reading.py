"""Opening a checkpoint's files, with errors that say what is wrong with them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from vkq.checkpoints.config import Config
from vkq.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{path} is a Git LFS pointer: run `git lfs pull` in its folder")
            file.seek(0)
            yield file
    except FileNotFoundError:
        raise ModelError(f"{path} is missing: download the whole model again") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None


def damaged(path: Path, reason: object) -> ModelError:
    return ModelError(f"{path} is damaged or truncated ({reason}): download it again")


def read_text(path: Path) -> str:
    with open_file(path) as file:
        try:
            return file.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise damaged(path, "not UTF-8") from None


def read_config(path: Path, *, optional: bool = False) -> Config:
    """A file that holds one JSON object."""
    if optional and not path.exists():
        return Config({}, str(path))
    try:
        values: Any = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise _not_json(path, error) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"not JSON: {error}") from None
    if not isinstance(values, dict):
        raise damaged(path, "not a JSON object")
    return Config(values, str(path))


def _not_json(path: Path, error: json.JSONDecodeError) -> ModelError:
    """A file that ends early is a bad download. Any other fault was most likely typed in."""
    text, at = error.doc, error.pos
    if not text.strip().startswith("{") or not text[at:].strip() or not text.strip().endswith("}"):
        return damaged(path, f"not JSON: {error}")
    # Python 3.13 points at the comma, and older versions at what follows it.
    comma = re.compile(r",\s*[]}]").match(text, max(text.rfind(",", 0, at + 1), 0))
    if comma and comma.end() > at:
        line = text.count("\n", 0, comma.start()) + 1
        return ModelError(f"{path} is not JSON: remove the trailing comma in line {line}")
    return ModelError(
        f"{path} is not JSON: correct line {error.lineno}, column {error.colno} ({error.msg})"
    )
