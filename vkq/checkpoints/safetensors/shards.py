"""The safetensors files of a folder, seen as one set of tensors."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from vkq.checkpoints.reading import damaged, read_config
from vkq.checkpoints.safetensors.tensor_file import Tensor, map_tensors
from vkq.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")
_SAMPLE_BYTES = 256

Fetch = Callable[[str], None]  # puts the named file in the folder


@dataclass(frozen=True)
class Shards:
    tensors: dict[str, Tensor]
    fingerprint: str


def open_shards(folder: Path, fetch: Fetch | None) -> Shards:
    tensors: dict[str, Tensor] = {}
    digest = hashlib.sha256()
    for name in _file_names(folder, must_exist=fetch is None):
        path = folder / name
        if fetch and not path.exists():
            fetch(name)
        found, _ = map_tensors(path)
        if twice := found.keys() & tensors.keys():
            raise damaged(path, f"another shard also holds tensor {min(twice)}")
        tensors |= found
        status = path.stat()
        digest.update(ascii((path.resolve(), status.st_size, status.st_mtime_ns)).encode())
        for tensor in found.values():  # some tools give every file the same time
            digest.update(tensor.data[:_SAMPLE_BYTES].tobytes())
    return Shards(tensors, digest.hexdigest())


def _file_names(folder: Path, must_exist: bool) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if (folder / INDEX).exists():
        return _indexed_names(folder / INDEX)
    if not must_exist:
        return [SINGLE_FILE]
    if any(any(folder.glob(pattern)) for pattern in _PICKLES):
        raise ModelError(
            f"{folder} has only pickled weights, which can run code when loaded: "
            "convert them to safetensors, for example with transformers' save_pretrained"
        )
    raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}: download the whole model")


def _indexed_names(index: Path) -> list[str]:
    shards = read_config(index).section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names:
        raise damaged(index, "it lists no shards")
    for name in names:
        # The name is judged, not where it resolves to: the hub's cache links out of the folder.
        path = PureWindowsPath(name)  # knows both separators, and drives
        if path.anchor or ".." in path.parts or "\0" in name:
            raise ModelError(
                f"{index} names a shard outside its folder, {name!r}: "
                "get the model from a source that you trust"
            )
    return names
