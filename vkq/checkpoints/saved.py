"""The folder that `vkq quantize` writes. docs/reference/saved-format.md describes it.

Every later version of vkq must open format versions 1 and 2, as tests/data holds them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vkq.checkpoints import packed_tensors
from vkq.checkpoints.checkpoint import Checkpoint
from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import damaged, open_file, read_config
from vkq.checkpoints.safetensors.float_weights import FloatWeights
from vkq.checkpoints.safetensors.shards import SINGLE_FILE, Fetch, open_shards
from vkq.checkpoints.safetensors.tensor_file import map_tensors, write_tensors
from vkq.checkpoints.safetensors.tokenizer_files import (
    TOKENIZER_FILES,
    read_tokenizer,
    tokenizer_files,
)
from vkq.errors import ModelError
from vkq.files import atomic_write
from vkq.weights.projection import Projection

METHOD = "vkq"
FORMAT_VERSION = 2  # it adds SQ-format. Other models are written as 1, which older readers open.
CONFIG = "config.json"

_SECTION = "quantization_config"


def is_saved(config: Config) -> bool:
    return config.section(_SECTION).values.get("quant_method") == METHOD


def file_names(source: Checkpoint) -> set[str]:
    """The files that `write_saved` makes of this checkpoint."""
    return {SINGLE_FILE, CONFIG, *(tokenizer_files(source.tokenizer) if source.tokenizer else ())}


def write_saved(
    folder: Path, source: Checkpoint, projections: Sequence[Projection], notes: Mapping[str, Any]
) -> None:
    """The source's config, tokenizer and vectors, with these matrices. `notes` are for people."""
    index, arrays = packed_tensors.encode(projections)
    with atomic_write(folder / SINGLE_FILE) as file:
        write_tensors(file, source.floats_read | arrays, {"matrices": json.dumps(index)})
    small = tokenizer_files(source.tokenizer) if source.tokenizer else {}
    for name, text in small.items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    version = FORMAT_VERSION if packed_tensors.uses_sq(index) else 1
    settings = {"quant_method": METHOD, "format_version": version, **notes}
    values = source.config.values | {_SECTION: settings}
    checksums = {name: _file_checksum(folder / name) for name in (SINGLE_FILE, *small)}
    settings["checksums"] = checksums | {CONFIG: _config_checksum(values)}
    with atomic_write(folder / CONFIG) as file:
        file.write(f"{json.dumps(values, indent=2)}\n".encode())


def listed_files(config: Config) -> set[str]:
    """The files of which a saved model's config has checksums."""
    checksums = config.section(_SECTION).section("checksums")
    return checksums.values.keys() & {SINGLE_FILE, CONFIG, *TOKENIZER_FILES}


def own_files(folder: Path) -> set[str]:
    """The files of a saved model that vkq wrote, and that nobody has edited since."""
    config = read_config(folder / CONFIG)
    checksums = config.section(_SECTION).section("checksums")
    present = {name for name in listed_files(config) if (folder / name).exists()}
    return {
        name
        for name in present
        if (name == SINGLE_FILE and not _is_of_another_tool(folder / name))
        or _checksum(folder, name, config) == checksums.text(name)
    }


def _is_of_another_tool(weights: Path) -> bool:
    """Nobody edits bit-planes, so vkq's weights with a wrong checksum are only damaged."""
    try:
        return "matrices" not in map_tensors(weights)[1]
    except ModelError:
        return False


def open_saved(folder: Path, config: Config, fetch: Fetch | None) -> Checkpoint:
    settings = config.section(_SECTION)
    if (version := settings.count("format_version")) > FORMAT_VERSION:
        raise ModelError(
            f"{config.source} has format version {version}, but this vkq reads up to "
            f"{FORMAT_VERSION}: upgrade vkq"
        )
    checksums = settings.section("checksums")
    for name in (CONFIG, *TOKENIZER_FILES):
        if name in checksums.values and _checksum(folder, name, config) != checksums.text(name):
            raise ModelError(
                f"{folder / name} is damaged (wrong checksum): download it again; or, if you "
                f'edited it, remove its line from "checksums" in {CONFIG}'
            )
    expected = checksums.text(SINGLE_FILE)
    tokenizer = read_tokenizer(folder, config)
    return Checkpoint(config, tokenizer, lambda: _SavedWeights(folder, fetch, expected))


class _SavedWeights(FloatWeights):
    def __init__(self, folder: Path, fetch: Fetch | None, checksum: str) -> None:
        super().__init__(open_shards(folder, fetch))
        self._path = path = folder / SINGLE_FILE
        if _file_checksum(path) != checksum:  # any bits are valid planes: nothing else would tell
            raise damaged(path, "wrong checksum")
        try:
            self._index = dict(json.loads(map_tensors(path)[1]["matrices"]))
            self._arrays = {name: tensor.array() for name, tensor in self._tensors.items()}
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(path, f"no valid index of matrices: {error}") from None
        floats = {name for name in self._tensors if name.rpartition(".")[0] not in self._index}
        self.names = floats | self._index.keys()
        self.fingerprint = checksum

    def projection(self, name: str) -> Projection:
        if name not in self._index:
            return super().projection(name)
        try:
            return packed_tensors.decode(name, self._index[name], self._arrays)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self._path, f"tensor {name}: {error}") from None


def _checksum(folder: Path, name: str, config: Config) -> str:
    return _config_checksum(config.values) if name == CONFIG else _file_checksum(folder / name)


def _file_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with open_file(path) as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()


def _config_checksum(values: Mapping[str, Any]) -> str:
    """The checksum of a config's values less its checksums. Layout and line ends do not matter."""
    settings = {key: value for key, value in values[_SECTION].items() if key != "checksums"}
    text = json.dumps({**values, _SECTION: settings}, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
