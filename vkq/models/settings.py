"""Settings that many architectures have, read from a config and checked."""

from collections.abc import Callable
from typing import NamedTuple

from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.ops import Activation
from vkq.graph.state import HEAD_SIZES

FULL, SLIDING = "full_attention", "sliding_attention"  # the values of layer_types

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


def read_window(config: Config, default: int | None = 4096) -> int | None:
    """The sliding window. Here a null is not the same as no key: it turns the window off."""
    if config.values.get("sliding_window", default) is None:
        return None
    return config.count("sliding_window", default)


def read_cap(config: Config, key: str, default: float | None = None) -> float | None:
    """A soft cap, which a null turns off."""
    return None if config.values.get(key, default) is None else config.number(key, default)


def read_sliding(config: Config, default: Callable[[int], bool]) -> Callable[[int], bool]:
    """Whether each layer slides: by layer_types, or sliding_window_pattern, or else the default."""
    if (
        not config.texts("layer_types", [])
        and config.values.get("sliding_window_pattern") is not None
    ):
        default = all_but_every(config.count("sliding_window_pattern"))
    return read_layer_types(config, SLIDING, default)


def read_layer_types(
    config: Config, kind: str, default: Callable[[int], bool]
) -> Callable[[int], bool]:
    """Whether each layer is of this kind, and not of full attention."""
    kinds = config.texts("layer_types", [])
    if not kinds:
        return default
    if len(kinds) != config.count("num_hidden_layers") or set(kinds) - {FULL, kind}:
        raise ModelError(
            f"layer_types in {config.source} must give {FULL} or {kind} for each layer"
        )
    return lambda index: kinds[index] == kind


def all_but_every(period: int) -> Callable[[int], bool]:
    """A test of a layer's index that fails for the last layer of each period."""
    return lambda index: (index + 1) % period != 0
