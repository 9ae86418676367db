"""Parts that decoder architectures have in common."""

import numpy as np

from vkq.checkpoints import Checkpoint
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.ops import Activation
from vkq.weights.projection import Projection

_MAX_HEAD = 512  # the attention kernels give a head at most 64 threads, of 8 elements each
_ROWS_AT_ONCE = 256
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


def read_heads(config: Config) -> tuple[int, int, int]:
    """The number of query heads, the number of key and value heads, and the size of one."""
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads)
    if heads % kv_heads:
        raise ModelError(
            f"num_attention_heads ({heads}) must be a multiple of "
            f"num_key_value_heads ({kv_heads}): correct {config.source}"
        )
    if size % 8 or size > _MAX_HEAD:
        raise ModelError(
            f"head size {size} is not supported: it must be a multiple of 8, up to {_MAX_HEAD}"
        )
    return heads, kv_heads, size


def read_window(config: Config) -> int | None:
    """Here a null is not the same as no key: it turns the window off."""
    if config.values.get("sliding_window", 4096) is None:
        return None
    return config.count("sliding_window", 4096)


def read_vocabulary(
    checkpoint: Checkpoint, config: Config, table: str, head: str
) -> tuple[Projection, Projection]:
    """The embedding and the head: one object twice if they are tied."""
    shape = config.count("vocab_size"), config.count("hidden_size")
    if not config.flag("tie_word_embeddings", False):
        return checkpoint.projection(table, *shape), checkpoint.projection(head, *shape)
    # A tied pair may be stored under either name, or both. As in transformers, two that differ
    # are kept apart.
    names = [name for name in (table, head) if checkpoint.has(f"{name}.weight")] or [table]
    stored = [checkpoint.projection(name, *shape) for name in names]
    return stored[0], stored[0] if _same(stored[0], stored[-1]) else stored[-1]


def _same(a: Projection, b: Projection) -> bool:
    def equal(start: int) -> bool:
        ours, theirs = (p.matrix.row_slice(start, start + _ROWS_AT_ONCE) for p in (a, b))
        return np.array_equal(ours.to_float(), theirs.to_float())

    return a is b or all(map(equal, range(0, a.rows, _ROWS_AT_ONCE)))
