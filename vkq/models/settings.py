"""Settings that many architectures have, read from a config and checked."""

from typing import NamedTuple

from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.ops import Activation
from vkq.graph.state import HEAD_SIZES

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu2": "relu2",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default)
    if name not in _ACTIVATIONS:
        raise ModelError(
            f"activation {name!r} is not supported: use a model with {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    size: int


def read_heads(config: Config) -> Heads:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise ModelError(
            f"num_attention_heads ({heads}) must be a multiple of "
            f"num_key_value_heads ({kv_heads}): correct {config.source}"
        )
    if size not in HEAD_SIZES:
        raise ModelError(
            f"head size {size} is not supported: "
            f"it must be a multiple of {HEAD_SIZES.step}, up to {HEAD_SIZES[-1]}"
        )
    return Heads(heads, kv_heads, size)


def read_window(config: Config) -> int | None:
    """Here a null is not the same as no key: it turns the window off."""
    if config.values.get("sliding_window", 4096) is None:
        return None
    return config.count("sliding_window", 4096)
