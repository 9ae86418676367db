"""One file for each family of architectures: a checkpoint in, a graph out."""

import os
from dataclasses import replace

from vkq import checkpoints
from vkq.checkpoints import Checkpoint
from vkq.checkpoints.config import Config
from vkq.checkpoints.saved import is_saved
from vkq.errors import ModelError
from vkq.graph.graph import Drafter, Graph
from vkq.models import (
    bitnet,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen3_5_moe,
    smollm3,
)
from vkq.models.family import Family
from vkq.models.layers import Weights
from vkq.models.rope import require_no_null_theta
from vkq.models.rotation import with_rotations

__all__ = ["build_graph", "build_mtp", "open_checkpoint"]

_FAMILIES: tuple[Family, ...] = (
    llama.FAMILY,
    mistral.FAMILY,
    mixtral.FAMILY,
    ministral3.FAMILY,
    qwen.FAMILY,
    qwen3_5.FAMILY,
    qwen3_5_moe.FAMILY,
    lfm2.FAMILY,
    gemma2.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    phi3.FAMILY,
    granite.FAMILY,
    smollm3.FAMILY,
    olmo.FAMILY,
    bitnet.FAMILY,
    gpt2.FAMILY,
    gpt_oss.FAMILY,
)
_BUILDS = {name: build for family in _FAMILIES for name, build in family.builds.items()}
_MTP_BUILDS = {name: build for family in _FAMILIES for name, build in family.mtp.items()}
_LAYOUTS = {name: family.safetensors for family in _FAMILIES for name in family.builds}
_ARCHITECTURES = [architecture for family in _FAMILIES for architecture in family.gguf]


def open_checkpoint(model: str | os.PathLike[str], update: bool = False) -> Checkpoint:
    """Open a folder, a GGUF file, or a model on the hub, whose newest files `update` gets."""
    return checkpoints.read_checkpoint(model, _LAYOUTS, _ARCHITECTURES, update)


def build_graph(checkpoint: Checkpoint) -> Graph:
    model_type = checkpoint.config.text("model_type")
    if model_type not in _BUILDS:
        raise ModelError(
            f"architecture {model_type!r} is not supported: "
            f"use a model of type {', '.join(_BUILDS)}"
        )
    if not is_saved(checkpoint.config):  # those must keep opening, whoever wrote them
        _require_runnable(checkpoint.config)
    graph = _BUILDS[model_type](checkpoint.config, Weights(checkpoint))
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    checkpoint.require_all_used(except_endings=(".rotary_emb.inv_freq",))
    return with_rotations(graph, checkpoint.config)


def build_mtp(checkpoint: Checkpoint, graph: Graph) -> Drafter | None:
    """The head for multi-token prediction of this checkpoint's graph, if it has one."""
    build = _MTP_BUILDS.get(checkpoint.config.text("model_type"))
    if not (mtp := build and build(checkpoint.config, Weights(checkpoint), graph)):
        return None
    return replace(mtp, graph=with_rotations(mtp.graph, checkpoint.config, is_mtp=True))


def _require_runnable(config: Config) -> None:
    """Refuses the settings that no family reads, or that its defaults would hide."""
    text = config.section("text_config")
    config = text if text.values else config
    require_no_null_theta(config)
    if not config.flag("is_causal", True):
        raise ModelError(f"{config.source} turns is_causal off: use a model that generates")
