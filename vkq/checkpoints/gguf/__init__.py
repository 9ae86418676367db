"""Models in GGUF, the format of llama.cpp. docs/reference/gguf.md lists what is supported."""

from collections.abc import Sequence
from pathlib import Path

from vkq.checkpoints.checkpoint import Checkpoint
from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.architectures import Architecture, read_architecture
from vkq.checkpoints.gguf.keys import Keys
from vkq.checkpoints.gguf.parts import Part, all_parts, first_part, open_part
from vkq.checkpoints.gguf.settings import read_settings, require_known_keys
from vkq.checkpoints.gguf.tensors import locate_tensors
from vkq.checkpoints.gguf.vocabulary import read_tokenizer
from vkq.checkpoints.gguf.weights import GgufWeights
from vkq.checkpoints.safetensors.shards import Fetch
from vkq.errors import ModelError

__all__ = ["open_gguf"]


def open_gguf(
    path: Path, supported: Sequence[Architecture], fetch: Fetch | None = None
) -> Checkpoint:
    """Opens a model from its file, or from any of its parts."""
    first = first_part(open_part(path), fetch)
    metadata = first.metadata
    architecture = read_architecture(metadata, supported)  # before more parts are downloaded
    require_known_keys(metadata, architecture)
    _require_no_refused_types(first, architecture)

    parts = all_parts(first, fetch)
    keys = Keys(metadata, architecture.name, locate_tensors(parts))
    config = Config(read_settings(keys, architecture), metadata.source)
    weights = [tensor for name, tensor in keys.tensors.items() if name not in keys.tensors_read]
    tokenizer = read_tokenizer(
        architecture.repair(metadata), architecture.pre_tokenizer, architecture.rstrip_tokens
    )
    return Checkpoint(config, tokenizer, lambda: GgufWeights(parts, weights, architecture, config))


def _require_no_refused_types(part: Part, architecture: Architecture) -> None:
    for entry in part.header.entries:
        if reason := architecture.refused_types.get(entry.type_id):
            raise ModelError(
                f"tensor {entry.name} has the unsupported type {entry.type_id} {reason}"
            )
