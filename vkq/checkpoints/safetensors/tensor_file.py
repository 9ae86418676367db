"""The safetensors container, mapped into memory.

The safetensors package validates the header. Its NumPy reader is not used, because it copies each
tensor and has no bfloat16; nor its writer, which cannot stream to an open file.
"""

import json
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from vkq.checkpoints.reading import damaged, open_file

# NumPy has no bfloat16: as in DenseMatrix, uint16 stands for it.
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_TYPES |= {"U32": "<u4", "I32": "<i4", "I16": "<i2", "U8": "|u1"}
_TYPE_NAMES = {np.dtype(code): name for name, code in _TYPES.items()}


@dataclass(frozen=True, eq=False)
class Tensor:
    type: str  # as safetensors names it
    shape: tuple[int, ...]
    data: np.ndarray  # read-only bytes of the mapped file
    transposed: bool = False  # `array` has the last two axes of `shape` swapped

    def array(self) -> np.ndarray:
        array = self.data.view(_TYPES[self.type]).reshape(self.shape)
        return array.swapaxes(-1, -2) if self.transposed and array.ndim > 1 else array


def map_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors and its metadata."""
    with open_file(path) as file:
        try:
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise damaged(path, error) from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()  # first, since mapping a file rewinds it on Windows
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = np.frombuffer(mapped, np.uint8)[start:]
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        name: Tensor(entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }
    return tensors, metadata


def write_tensors(
    file: BinaryIO, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # keeps all aligned
    start = 0
    for name, array in widest_first:
        header[name] = {
            "dtype": _TYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": (start, start + array.nbytes),
        }
        start += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in widest_first:
        file.write(np.ascontiguousarray(array).data)
