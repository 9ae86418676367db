"""A model in Hugging Face's folder layout."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from vkq.checkpoints.checkpoint import Checkpoint, Weights
from vkq.checkpoints.config import Config
from vkq.checkpoints.reading import read_config
from vkq.checkpoints.safetensors.awq import read_awq
from vkq.checkpoints.safetensors.bitnet import read_bitnet
from vkq.checkpoints.safetensors.float_weights import FloatWeights
from vkq.checkpoints.safetensors.gptq import read_gptq
from vkq.checkpoints.safetensors.layout import Layout
from vkq.checkpoints.safetensors.mxfp4 import Mxfp4Weights
from vkq.checkpoints.safetensors.quantization import TOOL_FILES, read_quantization, weight_names
from vkq.checkpoints.safetensors.shards import Fetch, Shards, open_shards
from vkq.checkpoints.safetensors.tokenizer_files import TOKENIZER_FILES, read_tokenizer
from vkq.checkpoints.saved import is_saved, open_saved
from vkq.errors import ModelError

Reader = Callable[[Shards], Weights]

_ADAPTER = "adapter_config.json"
# Patterns for all that is read before the weights, but for the older vocabulary files.
SMALL_FILES = ("config.json", "*.safetensors.index.json", _ADAPTER, *TOOL_FILES, *TOKENIZER_FILES)

# Each checks its quantization_config at once, and gives the reader to call after the download.
_BY_METHOD: dict[str, Callable[[Config], Reader]] = {
    "bitnet": read_bitnet,
    "gptq": read_gptq,
    "awq": read_awq,
    "mxfp4": lambda settings: Mxfp4Weights,
}


def open_folder(
    folder: Path, layouts: Mapping[str, Layout], fetch: Fetch | None = None
) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json: give a model in Hugging Face's layout")
    config = read_config(folder / "config.json")
    if is_saved(config):
        return open_saved(folder, config, fetch)
    if (folder / _ADAPTER).exists():
        raise ModelError(
            f"{folder / _ADAPTER} describes an adapter, which is not supported: merge it into the "
            "weights with PEFT, or remove that file to run the model without it"
        )
    settings = read_quantization(folder, config)
    reader = _reader(config, settings)
    layout = layouts.get(config.text("model_type", ""), Layout())
    tokenizer = read_tokenizer(folder, config, layout.stop_tokens)

    def open_weights() -> Weights:
        named = config.text("transformers_weights", "")
        shards = open_shards(folder, fetch, named, weight_names(settings))
        # A quantizing tool's settings may lie outside config.json.
        shards = replace(shards, fingerprint=shards.fingerprint + json.dumps(settings.values))
        return reader(layout.regularize(shards))

    return Checkpoint(config, tokenizer, open_weights)


def _reader(config: Config, settings: Config) -> Reader:
    if not settings.values:
        is_ternary = config.flag("is_bitnet_config", False)
        return read_bitnet(settings) if is_ternary else _float_weights
    method = settings.text("quant_method", "unnamed")
    if method not in _BY_METHOD:
        raise ModelError(
            f"quantization method {method!r} in {settings.source} is not supported: "
            f"use {', '.join(_BY_METHOD)}, or the model's float checkpoint with --bits"
        )
    return _BY_METHOD[method](settings)


def _float_weights(shards: Shards) -> Weights:
    if any(name.endswith(".qweight") for name in shards.tensors):
        raise ModelError(
            "the weights are quantized, but config.json has no quantization_config: add one with "
            'bits, group_size, and a quant_method of "gptq" or "awq"'
        )
    return FloatWeights(shards)
