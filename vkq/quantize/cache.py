"""Results on disk, so that they are computed only once. A damaged file counts as absent."""

import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vkq.checkpoints.packed_tensors import Arrays, decode, encode
from vkq.checkpoints.safetensors.tensor_file import map_tensors, write_tensors
from vkq.errors import ModelError
from vkq.files import atomic_write, is_locked, locked
from vkq.weights.projection import Projection

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Label:
    """What a quantized copy was made from, so that it can be listed and pruned."""

    model: str
    path: str
    fingerprint: str
    version: int  # of the method
    details: str


@contextmanager
def computing(path: Path) -> Iterator[None]:
    """Waits for any other run that computes this file, and makes later ones wait."""
    with ExitStack() as stack:
        with suppress(OSError):  # `save` reports a cache that cannot be written
            for folder in reversed(path.parents[:2]):
                if not folder.exists():  # the lock makes it, and a run that fails leaves nothing
                    stack.callback(_remove_if_empty, folder)
            if is_locked(path):
                _log.warning("waiting for another run, which is quantizing the same model")
            stack.enter_context(locked(path))
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def save(path: Path, projections: Sequence[Projection], label: Label) -> None:
    """Also removes the copies of what the model's files held before, which nothing would find."""
    for other in path.parent.glob("[0-9a-f]" * 32 + ".safetensors"):
        old = read_label(other) if label.path else None
        if old and old.path == label.path and old.fingerprint != label.fingerprint:
            with suppress(OSError):  # Windows keeps a file that is mapped
                other.unlink()
    try_to_write(path, *encode(projections), what="the quantized model", label=label)


def read_label(path: Path) -> Label | None:
    try:
        return Label(**json.loads(map_tensors(path)[1]["label"]))
    except (ModelError, KeyError, TypeError, ValueError):
        return None


def load(path: Path, originals: Sequence[Projection]) -> list[Projection] | None:
    """The quantized counterparts of `originals`, or None."""
    if (found := read(path)) is None:
        return None
    index, arrays = found
    try:
        return [replace(decode(p.name, index[p.name], arrays), bias=p.bias) for p in originals]
    except (KeyError, ValueError):
        return None


def write(
    path: Path, index: Any, arrays: Mapping[str, np.ndarray], label: Label | None = None
) -> None:
    """Writes arrays and an index, which is anything that JSON holds, with a checksum."""
    text = json.dumps(index)
    metadata = {"index": text, "checksum": _checksum(text, arrays)}
    if label:
        metadata["label"] = json.dumps(asdict(label))
    # Waiting for the disk takes long for a large model, and the checksum finds any damage.
    with atomic_write(path, durable=label is None) as file:
        write_tensors(file, arrays, metadata)


def try_to_write(
    path: Path, index: Any, arrays: Mapping[str, np.ndarray], what: str, label: Label | None = None
) -> None:
    try:
        write(path, index, arrays, label)
    except OSError as error:
        _log.warning("cannot cache %s (%s): set VKQ_CACHE to a folder", what, error)


def read(path: Path) -> tuple[Any, Arrays] | None:
    """What `write` was given, with the arrays mapped from the file."""
    try:
        tensors, metadata = map_tensors(path)
        arrays = {name: tensor.array() for name, tensor in tensors.items()}
        if metadata["checksum"] != _checksum(metadata["index"], arrays):
            return None
        return json.loads(metadata["index"]), arrays
    except (ModelError, KeyError):
        return None


def _checksum(index: str, arrays: Mapping[str, np.ndarray]) -> str:
    """A CRC of the contents. Any bits are valid planes, so nothing else would notice damage."""
    crc = zlib.crc32(index.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return f"{crc:08x}"
