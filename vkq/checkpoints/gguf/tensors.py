"""Each tensor's type and bytes, checked against the files that hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vkq.checkpoints.gguf.header import Entry
from vkq.checkpoints.gguf.parts import Part
from vkq.checkpoints.gguf.tensor_types import (
    Q2_0_ID,
    Q2_0_LAYOUTS,
    TYPES,
    BlockType,
    TensorType,
)
from vkq.checkpoints.reading import damaged
from vkq.errors import ModelError
from vkq.weights.packed import round_up


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]
    data: np.ndarray  # read-only bytes of the mapped file


def locate_tensors(parts: Sequence[Part]) -> dict[str, Tensor]:
    types = _types_in(parts)
    tensors = {}
    for part, entry, room in _with_room(parts):
        name, kind = entry.name, types[entry.type_id]
        size = kind.size(entry.shape)
        if name in tensors:
            raise damaged(part.path, f"tensor {name} appears twice")
        if size is None:
            raise damaged(part.path, f"tensor {name} is not whole blocks of {kind.name}")
        if entry.offset + size > len(part.data):
            raise damaged(part.path, f"tensor {name} runs past the end of the file")
        if size > room or entry.offset % part.header.alignment:
            raise damaged(part.path, f"tensor {name} is misplaced, or overlaps the next")
        tensors[name] = Tensor(name, kind, entry.shape, part.data[entry.offset :][:size])
    return tensors


def _with_room(parts: Sequence[Part]) -> Iterator[tuple[Part, Entry, int]]:
    """Each entry, with the bytes from its start to the next tensor or to the end of its file."""
    for part in parts:
        entries = sorted(part.header.entries, key=lambda entry: entry.offset)
        ends = [entry.offset for entry in entries[1:]] + [len(part.data)]
        for entry, end in zip(entries, ends, strict=False):  # a part may have no tensors
            yield part, entry, end - entry.offset


def _types_in(parts: Sequence[Part]) -> dict[int, TensorType]:
    types = dict(TYPES)
    for entry in (entry for part in parts for entry in part.header.entries):
        if entry.type_id not in types:
            if entry.type_id != Q2_0_ID:
                raise ModelError(
                    f"tensor {entry.name} has the unsupported type {entry.type_id}: use a file "
                    "in another type, such as Q4_0, Q4_K, Q8_0, TQ2_0 or I2_S"
                )
            types[entry.type_id] = _q2_0_layout(parts)
    return types


def _q2_0_layout(parts: Sequence[Part]) -> BlockType:
    """The one layout in which every Q2_0 tensor fills its room, but for alignment."""

    def fills(layout: BlockType, part: Part, entry: Entry, room: int) -> bool:
        size = layout.size(entry.shape)
        return size is not None and size <= room <= round_up(size, part.header.alignment)

    placed = [place for place in _with_room(parts) if place[1].type_id == Q2_0_ID]
    fitting = [layout for layout in Q2_0_LAYOUTS if all(fills(layout, *p) for p in placed)]
    if not fitting:
        raise damaged(parts[0].path, "its Q2_0 tensors fit neither blocks of 64 weights nor of 128")
    if len(fitting) > 1:
        raise ModelError(
            f"the Q2_0 tensors of {parts[0].path} fit both blocks of 64 weights and of 128, "
            "so their layout is unknown: use the model in another type"
        )
    return fitting[0]
