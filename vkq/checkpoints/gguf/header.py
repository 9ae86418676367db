"""The header of a GGUF file: metadata, then a table of tensors.

The `gguf` package's reader takes seconds on a large vocabulary, and rejects the type ids of BitNet
and Bonsai files. Here each length is checked against the file before it is used.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vkq.checkpoints.reading import damaged
from vkq.errors import ModelError
from vkq.weights.packed import round_up

# In a file of gigabytes, a damaged length can fit and still take minutes to follow. These limits
# are several times what the largest vocabularies need.
MAX_BYTES = 128 << 20
MAX_ITEMS = 1 << 22
_MAX_NESTING = 4
_MAX_DIMENSIONS = 4
_MAX_NAME = 1024

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # outermost first, as in NumPy
    type_id: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]
    alignment: int
    data_start: int


def parse_header(data: bytes | mmap.mmap, path: Path) -> Header:
    """The metadata and the list of tensors. `data` is the whole file."""
    if not b"GGUF".startswith(data[:4]):
        raise ModelError(f"{path} is not a GGUF file (it starts {data[:4]!r}): check the download")
    cursor = _Cursor(data, path)
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version} of"
        raise ModelError(f"{path} is {found} GGUF: use a little-endian file of version 2 or 3")
    tensor_count, key_count = cursor.count(), cursor.count()

    metadata = {}
    for _ in range(key_count):
        key = cursor.name()
        if key in metadata:
            raise damaged(path, f"key {key} appears twice")
        metadata[key] = cursor.values(cursor.number("I"), 1)[0]
    entries = [cursor.entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment is not a power of two")
    return Header(metadata, entries, alignment, round_up(cursor.position, alignment))


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap, path: Path) -> None:
        self.position = 0
        self._data = data
        self._path = path
        self._end = min(len(data), MAX_BYTES)
        self._items_left = MAX_ITEMS

    def take(self, size: int) -> bytes:
        start = self.position
        if size > self._end - start:
            limit = f"{MAX_BYTES >> 20} MiB" if self._end == MAX_BYTES else "the end of the file"
            raise damaged(self._path, f"its header runs past {limit}")
        self.position += size
        return self._data[start : self.position]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        count = self.number("Q")
        self._items_left -= count
        if self._items_left < 0:
            raise damaged(self._path, f"its header lists more than {MAX_ITEMS} items")
        return count

    def string(self) -> str:
        # Some vocabularies hold pieces that are not UTF-8.
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def name(self) -> str:
        name = self.string()
        if not 0 < len(name) <= _MAX_NAME or not name.isprintable():
            raise damaged(self._path, f"an unreadable name ends at byte {self.position}")
        return name

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind != _ARRAY:
            raise damaged(self._path, f"a value has the unknown type {kind}")
        if depth == _MAX_NESTING:
            raise damaged(self._path, "its arrays are nested too deeply")
        return [self.values(self.number("I"), self.count(), depth + 1) for _ in range(count)]

    def entry(self) -> Entry:
        name, dimensions = self.name(), self.number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise damaged(self._path, f"tensor {name} has {dimensions} dimensions")
        shape = self.numbers("Q", dimensions)[::-1]
        if 0 in shape:
            raise damaged(self._path, f"tensor {name} is empty")
        return Entry(name, shape, self.number("I"), self.number("Q"))
