"""SentencePiece's tokenizer.model. It is a protobuf message, of which a few fields matter."""

import struct
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vkq.checkpoints.reading import open_file
from vkq.errors import ModelError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # the types of pieces, which GGUF shares
_BPE = 2


class Piece(NamedTuple):
    text: str
    score: float
    type: int


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[Piece]
    adds_space: bool


def read_model(path: Path) -> SentencePieceModel:
    with open_file(path) as file:
        data = file.read()
    try:
        model = _fields(data)
        pieces = [_piece(_fields(piece)) for piece in model[1]]
        trainer, normalizer = _fields(model[2][-1]), _fields(_last(model, 3, b""))
    except (IndexError, AttributeError, TypeError, ValueError, struct.error):
        raise ModelError(
            f"{path} is damaged, or is not a SentencePiece model (tiktoken's files are not "
            "supported): use a revision of the model that has a tokenizer.json"
        ) from None
    unsupported = {
        "a model_type other than BPE": _last(trainer, 3, 1) != _BPE,
        "treat_whitespace_as_suffix": _last(trainer, 24, False),
        "a precompiled_charsmap": _last(normalizer, 2, b""),
        "remove_extra_whitespaces": _last(normalizer, 4, True),
    }
    if found := [name for name, is_set in unsupported.items() if is_set]:
        raise ModelError(
            f"{path} has {found[0]}, which is not supported: "
            "write a tokenizer.json with transformers' save_pretrained"
        )
    return SentencePieceModel(pieces, bool(_last(normalizer, 3, True)))


def _piece(fields: Mapping[int, list[Any]]) -> Piece:
    (score,) = struct.unpack("<f", _last(fields, 2, bytes(4)))
    return Piece(fields[1][-1].decode(), score, _last(fields, 3, NORMAL))


def _last(fields: Mapping[int, list[Any]], number: int, default: Any) -> Any:
    return (fields.get(number) or [default])[-1]


def _fields(data: bytes) -> dict[int, list[Any]]:
    """The values of each field of a message, by its number. A varint is an int, the rest bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(data, at)
            fields[number].append(value)
            continue
        size, at = _varint(data, at) if wire_type == 2 else ({1: 8, 5: 4}.get(wire_type, -1), at)
        if not 0 <= size <= len(data) - at:
            raise ValueError("not a field")
        fields[number].append(data[at : at + size])
        at += size
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise ValueError("not a varint")
