"""Models in GGUF, the format of llama.cpp. docs/gguf.md lists what is supported."""

from pathlib import Path

from vkq.checkpoints.checkpoint import Checkpoint
from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf import bitnet
from vkq.checkpoints.gguf.architectures import read_architecture
from vkq.checkpoints.gguf.parts import all_parts, first_part, open_part
from vkq.checkpoints.gguf.settings import read_settings, require_known_keys
from vkq.checkpoints.gguf.tensors import locate_tensors
from vkq.checkpoints.gguf.vocabulary import read_tokenizer
from vkq.checkpoints.gguf.weights import GgufWeights
from vkq.checkpoints.safetensors.shards import Fetch

__all__ = ["open_gguf"]


def open_gguf(path: Path, fetch: Fetch | None = None) -> Checkpoint:
    """`path` is the model's file, or any of its parts."""
    first = first_part(open_part(path), fetch)
    metadata = first.metadata
    architecture = read_architecture(metadata)  # refused before more parts are downloaded
    require_known_keys(metadata, architecture)
    is_bitnet = architecture.model_type == "bitnet"
    if is_bitnet:
        bitnet.refuse_lookup_types(first)

    parts = all_parts(first, fetch)
    tensors = locate_tensors(parts)
    settings = read_settings(metadata, architecture, tensors)
    if is_bitnet:
        settings["hidden_act"] = bitnet.activation(metadata, architecture)
        metadata = bitnet.with_repaired_tokenizer(metadata, architecture)
    config = Config(settings, metadata.source)
    return Checkpoint(
        config, read_tokenizer(metadata), lambda: GgufWeights(parts, tensors, architecture, config)
    )
