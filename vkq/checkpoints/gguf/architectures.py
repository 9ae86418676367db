"""What a model file tells the reader about its family's GGUF files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.keys import Keys
from vkq.errors import ModelError

_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?([\w.]+?)(\.weight|\.bias)?", re.ASCII)


@dataclass(frozen=True)
class Architecture:
    name: str  # the value of general.architecture, which also starts the file's keys
    model_type: str
    # Hugging Face's name for each tensor, with N for the layer and without .weight or .bias, unless
    # the two names end differently.
    tensors: Mapping[str, str]
    # Gives the config's entries, beyond the sizes that every file states.
    settings: Callable[[Keys], dict[str, Any]]
    # The family's own keys, which others refuse. Each has the config key that its value is copied
    # to, or None if `settings` reads it.
    keys: Mapping[str, str | None] = field(default_factory=dict)
    paired_rope: bool = False  # whether the converter puts the rows that RoPE mixes side by side
    token_scale: bool = False  # whether the layers were trained with one scale for a token
    refused_types: Mapping[int, str] = field(default_factory=dict)  # the reason, by type id
    repair: Callable[[Config], Config] = lambda metadata: metadata  # mends the tokenizer's keys
    pre_tokenizer: str = "gpt-2"  # for old files, which name none
    rstrip_tokens: tuple[str, ...] = ()  # tokens that swallow the whitespace after them

    def rename(self, tensor: str) -> str:
        """Hugging Face's name for a tensor. An unknown name stays, and is refused as unused."""
        match = _TENSOR_NAME.fullmatch(tensor)
        if not match:
            return tensor
        layer, stem, ending = match.groups("")
        stem = f"blk.N.{stem}" if layer else stem
        if stem + ending in self.tensors:
            stem, ending = stem + ending, ""
        known = self.tensors.get(stem)
        return known.replace(".N.", f".{layer}.") + ending if known else tensor


def read_architecture(metadata: Config, supported: Sequence[Architecture]) -> Architecture:
    kind, name = metadata.text("general.type", "model"), metadata.text("general.architecture")
    if kind != "model":
        raise ModelError(f"{metadata.source} is of type {kind!r}: give the file of a whole model")
    for architecture in supported:
        if architecture.name == name:
            return architecture
    raise ModelError(
        f"architecture {name!r} is not supported: "
        f"use a GGUF model of type {', '.join(known.name for known in supported)}"
    )
