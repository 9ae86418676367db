"""Files in; config, weights and tokenizer out."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from vkq.checkpoints import hub
from vkq.checkpoints.checkpoint import Checkpoint
from vkq.checkpoints.gguf import open_gguf
from vkq.checkpoints.gguf.architectures import Architecture
from vkq.checkpoints.gguf.keys import Keys
from vkq.checkpoints.reading import open_file
from vkq.checkpoints.safetensors.folder import open_folder
from vkq.checkpoints.safetensors.layout import Layout
from vkq.errors import InputError, ModelError
from vkq.text.tokenizer import Tokenizer

__all__ = ["Architecture", "Checkpoint", "Keys", "Layout", "Tokenizer", "read_checkpoint"]


def read_checkpoint(
    model: str | os.PathLike[str],
    layouts: Mapping[str, Layout],
    architectures: Sequence[Architecture],
) -> Checkpoint:
    """Open a folder or a GGUF file, or else a Hugging Face id or `owner/repo:file.gguf`.

    Nothing in it is unpickled or executed. The layouts, by model type, and the architectures come
    from the model files: `vkq.models.open_checkpoint` passes them.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"the model must be a Hugging Face id or a folder or file, not {model!r}")
    path = Path(model)
    try:
        path = path.expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot open {path}: {error}") from None
    if is_folder:
        _require_no_loose_gguf(path)
        return open_folder(path, layouts)
    if is_file:
        return _open_file(path, architectures)
    if isinstance(model, str) and (named := hub.split_gguf_id(model)):
        path, fetch = hub.gguf_file(*named)
        return open_gguf(path, architectures, fetch)
    if path.suffix.lower() == ".gguf":
        raise ModelError(f"no such file: {path}; give a GGUF file, or owner/repo:file.gguf")
    if isinstance(model, str) and hub.is_id(model):
        folder = hub.snapshot(model)
        return open_folder(folder, layouts, fetch=partial(hub.fetch, model, folder))
    raise ModelError(f"no such folder: {path}; give a model folder, or a hub id like owner/name")


def _open_file(path: Path, architectures: Sequence[Architecture]) -> Checkpoint:
    with open_file(path) as file:
        is_gguf = file.read(4) == b"GGUF"  # caches, such as Ollama's, name files by their hash
    if is_gguf or path.suffix.lower() == ".gguf":
        return open_gguf(path, architectures)
    raise ModelError(f"{path} is a file: give the folder that holds it and config.json")


def _require_no_loose_gguf(folder: Path) -> None:
    """Refuses a folder of GGUF files.

    It holds several precisions as a rule, so the user must choose.
    """
    if not (folder / "config.json").exists() and (files := sorted(folder.glob("*.gguf"))):
        raise ModelError(f"{folder} has no config.json: give a GGUF file, such as {files[0]}")
