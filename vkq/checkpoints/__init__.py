"""Files in; config, weights and tokenizer out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vkq.checkpoints import hub
from vkq.checkpoints.checkpoint import Checkpoint, Origin
from vkq.checkpoints.gguf import open_gguf
from vkq.checkpoints.gguf.architectures import Architecture
from vkq.checkpoints.gguf.keys import Keys
from vkq.checkpoints.gguf_choice import choose_gguf, gguf_models, is_gguf
from vkq.checkpoints.hub_names import HubName, parse_name
from vkq.checkpoints.reading import open_file
from vkq.checkpoints.safetensors.folder import open_folder
from vkq.checkpoints.safetensors.layout import Layout
from vkq.checkpoints.safetensors.shards import Fetch
from vkq.errors import InputError, ModelError
from vkq.text.tokenizer import Tokenizer

__all__ = ["Architecture", "Checkpoint", "Keys", "Layout", "Tokenizer", "read_checkpoint"]


def read_checkpoint(
    model: str | os.PathLike[str],
    layouts: Mapping[str, Layout],
    architectures: Sequence[Architecture],
    update: bool = False,
) -> Checkpoint:
    """Open a folder or a GGUF file, or else a model on the hub, whose newest files `update` gets.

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
    name, fetch = None, None
    if is_folder:
        path = _model_in(path)
    elif not is_file:
        name, path, fetch = hub.download(_hub_name(model, path), update)
    if path.is_dir():
        checkpoint = open_folder(path, layouts, fetch)
    else:
        checkpoint = _open_file(path, architectures, fetch)
    # The hub's files are links, and a split model's parts lie beside the link.
    checkpoint.origin = Origin(str(name or path.resolve()), str(path.absolute()))
    return checkpoint


def _hub_name(model: str | os.PathLike[str], path: Path) -> HubName:
    if isinstance(model, str) and (name := parse_name(model)):
        return name
    if is_gguf(path.name):
        raise ModelError(f"no such file: {path}; give a GGUF file, or owner/repo:file.gguf")
    raise ModelError(f"no such folder: {path}; give a model folder, or a hub id like owner/name")


def _open_file(
    path: Path, architectures: Sequence[Architecture], fetch: Fetch | None
) -> Checkpoint:
    with open_file(path) as file:
        has_magic = file.read(4) == b"GGUF"  # caches, such as Ollama's, name files by their hash
    if has_magic or is_gguf(path.name):
        return open_gguf(path, architectures, fetch)
    raise ModelError(f"{path} is a file: give the folder that holds it and config.json")


def _model_in(folder: Path) -> Path:
    """The folder itself, unless it holds GGUF files in place of safetensors."""
    if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
        return folder
    files = [path.name for path in folder.glob("*")]
    if not gguf_models(files):
        return folder
    return folder / choose_gguf(files, "", str(folder), f"{folder}{os.sep}")
