"""The file or files of a GGUF model, mapped into memory."""

import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.header import Header, parse_header
from vkq.checkpoints.reading import damaged, open_file
from vkq.checkpoints.safetensors.shards import Fetch
from vkq.checkpoints.stamps import Stamp
from vkq.errors import ModelError

_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Part:
    path: Path
    header: Header
    data: np.ndarray  # the read-only bytes that follow the header
    stamp: Stamp

    @property
    def metadata(self) -> Config:
        return Config(self.header.metadata, str(self.path))


def open_part(path: Path) -> Part:
    with open_file(path) as file:
        if os.fstat(file.fileno()).st_size == 0:  # which cannot be mapped
            raise damaged(path, "it is empty")
        stamp = Stamp.of(path)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = parse_header(mapped, path)
    return Part(path, header, np.frombuffer(mapped, np.uint8)[header.data_start :], stamp)


def first_part(given: Part, fetch: Fetch | None) -> Part:
    """The part that holds the metadata, from any part of the same model."""
    return _sibling(given, 0, fetch) if given.header.metadata.get("split.no") else given


def all_parts(first: Part, fetch: Fetch | None) -> list[Part]:
    parts = [first, *(_sibling(first, index, fetch) for index in range(1, _count(first)))]
    found = sum(len(part.header.entries) for part in parts)
    if len(parts) > 1 and found != first.metadata.count("split.tensors.count", found):
        raise damaged(first.path, f"its parts hold {found} tensors, not split.tensors.count")
    return parts


def _count(part: Part) -> int:
    """The number of parts. Some tools write 0 for a model that is not split."""
    return part.metadata.count("split.count") if part.header.metadata.get("split.count") else 1


def _sibling(part: Part, index: int, fetch: Fetch | None) -> Part:
    count, name = _count(part), _PART_NAME.fullmatch(part.path.name)
    if not name or int(name[2]) != count:
        raise ModelError(
            f"{part.path} is one of {count} parts: keep them in one folder, "
            f"with names like model-00001-of-{count:05}.gguf"
        )
    path = part.path.with_name(f"{name[1]}-{index + 1:05}-of-{name[2]}{name[3]}")
    if fetch and not path.exists():
        fetch(path.name)
    sibling = open_part(path)
    if (sibling.header.metadata.get("split.no"), _count(sibling)) != (index, count):
        raise ModelError(
            f"{path} is not part {index + 1} of {count}: download the whole model again"
        )
    return sibling
