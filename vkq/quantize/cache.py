"""Results on disk, so that they are computed only once. A damaged file counts as absent."""

import json
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vkq.checkpoints.packed_tensors import Arrays, decode, encode
from vkq.checkpoints.safetensors.tensor_file import map_tensors, write_tensors
from vkq.errors import ModelError
from vkq.files import atomic_write
from vkq.weights.projection import Projection

_log = logging.getLogger(__name__)


def save(path: Path, projections: Sequence[Projection]) -> None:
    try_to_write(path, *encode(projections), what="the quantized model")


def load(path: Path, originals: Sequence[Projection]) -> list[Projection] | None:
    """The quantized counterparts of `originals`, or None."""
    if (found := read(path)) is None:
        return None
    index, arrays = found
    try:
        return [replace(decode(p.name, index[p.name], arrays), bias=p.bias) for p in originals]
    except (KeyError, ValueError):
        return None


def write(path: Path, index: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays and an index, which is anything that JSON holds, with a checksum."""
    text = json.dumps(index)
    with atomic_write(path) as file:
        write_tensors(file, arrays, {"index": text, "checksum": _checksum(text, arrays)})


def try_to_write(path: Path, index: Any, arrays: Mapping[str, np.ndarray], what: str) -> None:
    try:
        write(path, index, arrays)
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
