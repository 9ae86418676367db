"""GGUF's metadata as the config that transformers would have written."""

from typing import Any

from vkq.checkpoints.config import Config
from vkq.checkpoints.gguf.architectures import Architecture
from vkq.checkpoints.gguf.keys import Keys
from vkq.checkpoints.gguf.rotation import read_rotation
from vkq.errors import ModelError

_WINDOW = "attention.sliding_window"

# Keys below follow the architecture's name. Every family reads these, or can ignore them.
_KNOWN_KEYS = {
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "pooling_type",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "vocab_size",
}
# A key that is neither here nor the family's own must be switched off: by this value, or by 0.
_NEUTRAL_VALUES = {"attention.causal": True, "rope.scaling.attn_factor": 1}


def require_known_keys(metadata: Config, architecture: Architecture) -> None:
    """Refuses unknown keys.

    With one such as `expert_count` ignored, a model would talk nonsense.
    """
    for key, value in metadata.values.items():
        short = key.removeprefix(f"{architecture.name}.")
        known = short in _KNOWN_KEYS or short in architecture.keys
        if short != key and not known and value != _NEUTRAL_VALUES.get(short, 0):
            raise ModelError(f"{key} in {metadata.source} is not supported: use a model without it")


def read_settings(keys: Keys, architecture: Architecture) -> dict[str, Any]:
    embedding, context = keys.tensors.get("token_embd.weight"), keys.count("context_length")
    sizes = {
        "model_type": architecture.model_type,
        "hidden_size": keys.count("embedding_length"),
        "num_attention_heads": keys.count("attention.head_count"),
        "num_hidden_layers": keys.count("block_count"),
        "max_position_embeddings": context,
        # The key for this is optional. Without an embedding, the model names that as missing.
        "vocab_size": embedding.shape[0] if embedding else 1,
        "tie_word_embeddings": "output.weight" not in keys.tensors,
    }
    if _WINDOW not in architecture.keys and keys.has(_WINDOW) and keys.count(_WINDOW) < context:
        raise keys.refusal(_WINDOW, "attention sees the whole context")
    own = architecture.keys.items()
    copied = {name: keys.get(key) for key, name in own if name and keys.has(key)}
    return sizes | architecture.settings(keys) | copied | read_rotation(keys, architecture)
