"""GPT-2: learned positions, LayerNorm, biases throughout, and an MLP with no gate."""

from dataclasses import replace

import numpy as np

from vkq.checkpoints import Checkpoint
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder
from vkq.graph.ops import CacheLayer, Graph, Norm, Rope
from vkq.models.parts import read_activation, read_heads, read_vocabulary
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Projection

_OWN_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
_FIXED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


def build(checkpoint: Checkpoint) -> Graph:
    config, weights = _read_config(checkpoint.config), checkpoint.projection
    hidden, context = config.count("hidden_size"), config.count("max_position_embeddings")
    inner = config.count("n_inner", 4 * hidden)
    heads, _, head_size = read_heads(config)
    if heads * head_size != hidden:
        raise ModelError(f"n_embd must be a multiple of n_head: correct {config.source}")
    activation = read_activation(config, "activation_function", "gelu_new")
    no_rope = Rope(np.zeros(head_size // 2))

    def norm(name: str) -> Norm:
        gain, bias = (checkpoint.vector(f"{name}.{part}", hidden) for part in ("weight", "bias"))
        return Norm(gain, config.number("layer_norm_epsilon", 1e-5), bias)

    table, head = read_vocabulary(checkpoint, config, "transformer.wte", "lm_head")
    graph = Builder()
    x = graph.embed(table, hidden, checkpoint.table("transformer.wpe", context, hidden))
    for index in range(config.count("num_hidden_layers")):
        layer = f"transformer.h.{index}"
        q, k, v = _thirds(weights(f"{layer}.attn.c_attn", 3 * hidden, hidden, bias=True))
        out = weights(f"{layer}.attn.c_proj", hidden, hidden, bias=True)
        cache = CacheLayer(heads, heads, head_size, no_rope)
        x = graph.linear(graph.attention(x, q, k, v, norm(f"{layer}.ln_1"), cache), out, add=x)

        up = weights(f"{layer}.mlp.c_fc", inner, hidden, bias=True)
        down = weights(f"{layer}.mlp.c_proj", hidden, inner, bias=True)
        x = graph.linear(graph.activated(x, up, norm(f"{layer}.ln_2"), activation), down, add=x)
    return graph.finish(x, head, norm("transformer.ln_f"), context)


def _read_config(config: Config) -> Config:
    """With the sizes under the usual keys, which transformers takes too."""
    for key, value in _FIXED.items():
        if config.flag(key, value) != value:
            raise ModelError(
                f"{key} in {config.source} is not supported: use a model with GPT-2's own scaling"
            )
    sizes = {key: config.count(own, config.values.get(key)) for key, own in _OWN_KEYS.items()}
    return config.with_defaults(tie_word_embeddings=True, **sizes)


def _thirds(whole: Projection) -> list[Projection]:
    size = whole.rows // 3
    if not isinstance(whole.matrix, DenseMatrix) and size % BLOCK_ROWS:
        raise ModelError(
            f"tensor {whole.name} is low-bit, so n_embd must be a multiple of {BLOCK_ROWS}: "
            "use the model's float checkpoint"
        )
    return [
        replace(
            whole,
            name=f"{whole.name}[{part}]",
            matrix=whole.matrix.row_slice(start, start + size),
            bias=None if whole.bias is None else whole.bias[start : start + size],
        )
        for part, start in zip("qkv", range(0, whole.rows, size), strict=True)
    ]
