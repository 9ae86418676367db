"""One file for each architecture: a checkpoint in, a graph out."""

from vkq.checkpoints import Checkpoint, open_checkpoint
from vkq.errors import ModelError
from vkq.graph.graph import Graph
from vkq.models import bitnet, gpt2, llama, mistral, qwen
from vkq.models.layers import Weights

__all__ = ["build_graph", "open_checkpoint"]

_BY_MODEL_TYPE = {
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "bitnet": bitnet.build,
    "gpt2": gpt2.build,
}


def build_graph(checkpoint: Checkpoint) -> Graph:
    model_type = checkpoint.config.text("model_type")
    if model_type not in _BY_MODEL_TYPE:
        raise ModelError(
            f"architecture {model_type!r} is not supported: "
            f"use a model of type {', '.join(_BY_MODEL_TYPE)}"
        )
    graph = _BY_MODEL_TYPE[model_type](checkpoint.config, Weights(checkpoint))
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    checkpoint.require_all_used(except_endings=(".rotary_emb.inv_freq",))
    return graph
