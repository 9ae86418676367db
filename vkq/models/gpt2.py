"""GPT-2: learned positions, LayerNorm, biases throughout, and an MLP with no gate."""

from typing import Any

from vkq.checkpoints import Architecture, Keys, Layout
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder, Tensor
from vkq.graph.graph import Graph
from vkq.models.family import Family
from vkq.models.layers import Weights, layers, linear, split_linear, vocabulary
from vkq.models.settings import read_activation, read_heads

_OWN_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
_FIXED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


def build(c: Config, w: Weights) -> Graph:
    c = _read_config(c)
    hidden, context = c.count("hidden_size"), c.count("max_position_embeddings")
    heads, _, size = read_heads(c)
    if heads * size != hidden:
        raise ModelError(f"n_embd must be a multiple of n_head: correct {c.source}")
    activation, g = read_activation(c, "activation_function", "gelu_new"), Builder()

    def norm(x: Tensor, w: Weights) -> Tensor:
        eps = c.number("layer_norm_epsilon", 1e-5)
        return x.norm(w["weight"].vector(hidden), eps, w["bias"].vector(hidden))

    table, head = vocabulary(w["transformer.wte"], w["lm_head"], c)
    x = g.embed(table, hidden) + g.embed_position(w["transformer.wpe"].table(context, hidden))
    for _, layer in layers(g, w["transformer.h"], c):
        parts = dict.fromkeys("qkv", hidden)
        q, k, v = split_linear(norm(x, layer["ln_1"]), layer["attn.c_attn"], parts, bias=True)
        x = x + linear(q.attend(k, v, size), layer["attn.c_proj"], hidden, bias=True)
        inner = c.count("n_inner", 4 * hidden)
        h = linear(norm(x, layer["ln_2"]), layer["mlp.c_fc"], inner, bias=True)
        x = x + linear(h.activate(activation), layer["mlp.c_proj"], hidden, bias=True)
    return g.graph(norm(x, w["transformer.ln_f"]).matmul(head), context)


def _read_config(config: Config) -> Config:
    """The config with the sizes under the usual keys, which transformers takes too."""
    for key, value in _FIXED.items():
        if config.flag(key, value) != value:
            raise ModelError(
                f"{key} in {config.source} is not supported: use a model with GPT-2's own scaling"
            )
    sizes = {key: config.count(own, config.values.get(key)) for key, own in _OWN_KEYS.items()}
    return config.with_defaults(tie_word_embeddings=True, **sizes)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    return {
        "n_inner": keys.count("feed_forward_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


_GGUF_TENSORS = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.N.attn_norm": "transformer.h.N.ln_1",
    "blk.N.attn_qkv": "transformer.h.N.attn.c_attn",
    "blk.N.attn_output": "transformer.h.N.attn.c_proj",
    "blk.N.ffn_norm": "transformer.h.N.ln_2",
    "blk.N.ffn_up": "transformer.h.N.mlp.c_fc",
    "blk.N.ffn_down": "transformer.h.N.mlp.c_proj",
}
_LAYOUT = Layout(
    # The original release leaves "transformer." off its names, and stores the causal mask.
    prefixes={start: f"transformer.{start}" for start in ("h.", "wte.", "wpe.", "ln_f.")},
    skipped_endings=(".attn.bias", ".attn.masked_bias"),
    transposed_endings=(".c_attn.weight", ".c_proj.weight", ".c_fc.weight"),
)
FAMILY = Family(
    {"gpt2": build}, (Architecture("gpt2", "gpt2", _GGUF_TENSORS, _gguf_settings),), _LAYOUT
)
