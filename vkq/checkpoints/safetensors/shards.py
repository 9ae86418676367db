"""The safetensors files of a folder, seen as one set of tensors."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from vkq.checkpoints.reading import damaged, open_file, read_config
from vkq.checkpoints.safetensors.tensor_file import Tensor, map_tensors
from vkq.checkpoints.stamps import Stamp
from vkq.errors import ModelError

SINGLE_FILE = "model.safetensors"
_INDEX_ENDING = ".index.json"
INDEX = SINGLE_FILE + _INDEX_ENDING
_PICKLES = ("pytorch_model*.bin", "gptq_model*.bin", "*.pt", "*.pth", "*.ckpt")
_SAMPLE_BYTES = 256

Fetch = Callable[[str], None]  # puts the named file in the folder


@dataclass(frozen=True)
class Shards:
    tensors: dict[str, Tensor]
    fingerprint: str
    stamps: list[Stamp]


def open_shards(
    folder: Path, fetch: Fetch | None, named: str = "", stems: Sequence[str] = ()
) -> Shards:
    """`named` is the file or index that the config names. `stems` are other names to look for."""
    tensors: dict[str, Tensor] = {}
    digest, stamps = hashlib.sha256(), []
    first = _inside(named, folder / "config.json") if named else _find(folder, fetch, stems)
    for name in _indexed_names(folder / first) if first.endswith(_INDEX_ENDING) else [first]:
        path = folder / name
        if fetch and not path.exists():
            fetch(name)
        with open_file(path):  # which names a file that is missing
            stamps.append(Stamp.of(path))
        found, _ = map_tensors(path)
        if twice := found.keys() & tensors.keys():
            raise damaged(path, f"another shard also holds tensor {min(twice)}")
        tensors |= found
        digest.update(stamps[-1].key)
        for tensor in found.values():  # Windows keeps no time of the last change
            digest.update(tensor.data[:_SAMPLE_BYTES].tobytes())
    return Shards(tensors, digest.hexdigest(), stamps)


def _find(folder: Path, fetch: Fetch | None, stems: Sequence[str]) -> str:
    """The name of the weights' file, or of their index."""
    others = [_inside(f"{stem}.safetensors", folder) for stem in stems]
    files = list(dict.fromkeys([SINGLE_FILE, *others]))
    for name in files:
        for candidate in name, name + _INDEX_ENDING:
            if (folder / candidate).exists():
                return candidate
    if fetch:
        return _fetch_any(files, fetch)
    # A tool may choose any name, and leaves no doubt if there is only one.
    indexes = sorted(path.name for path in folder.glob(f"*.safetensors{_INDEX_ENDING}"))
    found = indexes or sorted(path.name for path in folder.glob("*.safetensors"))
    if indexes or not any("-of-" in name for name in found):  # shards need their index
        if len(found) == 1:
            return found[0]
        if found:
            raise ModelError(
                f"{folder} has several sets of weights ({', '.join(found)}): "
                'name one as "transformers_weights" in config.json'
            )
    if any(any(folder.glob(pattern)) for pattern in _PICKLES):
        raise ModelError(
            f"{folder} has only pickled weights, which can run code when loaded: "
            "convert them to safetensors, for example with transformers' save_pretrained"
        )
    raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}: download the whole model")


def _fetch_any(names: Sequence[str], fetch: Fetch) -> str:
    errors = []
    for name in names:
        try:
            fetch(name)
            return name
        except ModelError as error:
            errors.append(error)
    raise errors[0]


def _indexed_names(index: Path) -> list[str]:
    shards = read_config(index).section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names:
        raise damaged(index, "it lists no shards")
    return [_inside(name, index) for name in names]


def _inside(name: str, source: Path) -> str:
    # The name is judged, not where it resolves to: the hub's cache links out of the folder.
    path = PureWindowsPath(name)  # knows both separators, and drives
    if path.anchor or ".." in path.parts or "\0" in name:
        raise ModelError(
            f"{source} names a shard outside its folder, {name!r}: "
            "get the model from a source that you trust"
        )
    return name
