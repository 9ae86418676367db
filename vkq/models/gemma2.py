"""Gemma 2: a norm on both sides of each sublayer, soft caps, and a window in every other layer."""

from typing import Any

from vkq.checkpoints import Architecture, Keys, Layout
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder, Tensor
from vkq.graph.graph import Graph
from vkq.models import gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, vocabulary
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import all_but_every, read_cap, read_heads, read_sliding, read_window

# GGUF's converter has added the 1 to each norm's weight. This config key, vkq's own, says so.
NORMS_HAVE_ONE = "norm_weights_include_one"


def build(c: Config, w: Weights) -> Graph:
    c = with_defaults(c).with_defaults(vocab_size=256000, max_position_embeddings=8192)
    bias, cap = c.flag("attention_bias", False), read_cap(c, "attn_logit_softcapping", 50)
    scale, slides = c.number("query_pre_attn_scalar") ** -0.5, read_sliding(c, all_but_every(2))
    rotary, local_window, g = read_rope(c, read_heads(c).size), read_window(c), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size")) * c.count("hidden_size") ** 0.5
    for index, layer in layers(g, w["model.layers"], c):
        q, k, v = qkv(norm(x, layer["input_layernorm"], c), layer["self_attn"], c, bias)
        window = local_window if slides(index) else None
        h = attend(q, k, v, c, rotary, window=window, scale=scale, cap=cap)
        h = linear(h, layer["self_attn.o_proj"], x.width, bias)
        x = x + norm(h, layer["post_attention_layernorm"], c)
        h = gated_mlp(norm(x, layer["pre_feedforward_layernorm"], c), layer["mlp"], c)
        x = x + norm(h, layer["post_feedforward_layernorm"], c)
    logits = norm(x, w["model.norm"], c).matmul(head)
    logits = logits.soft_cap(read_cap(c, "final_logit_softcapping", 30))
    return g.graph(logits, read_context(c))


def norm(x: Tensor, w: Weights, c: Config, size: int | None = None) -> Tensor:
    """RMSNorm with a gain of 1 + weight, of the whole row or of each head of `size`."""
    weight = w["weight"].vector(size or x.width)
    gain = weight if c.flag(NORMS_HAVE_ONE, False) else 1 + weight
    return x.norm(gain, c.number("rms_norm_eps", 1e-6))


def with_defaults(c: Config) -> Config:
    """The config with the defaults that Gemma 2 and 3 share. Published configs lean on them."""
    if c.flag("use_bidirectional_attention", False):
        raise ModelError(f"{c.source} sets use_bidirectional_attention: use a model that generates")
    c = c.with_defaults(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26)
    c = c.with_defaults(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    c = c.with_defaults(query_pre_attn_scalar=256, tie_word_embeddings=True)
    return c.with_values(hidden_act=c.text("hidden_activation", "gelu_pytorch_tanh"))


def gguf_settings(keys: Keys, layers_of_27b: int) -> dict[str, Any]:
    """The config of a Gemma.

    No key gives the attention's scale. It follows from the head size, except in the 27B.
    """
    settings = gguf.decoder_settings(keys) | gguf.sliding_settings(keys)
    scalar = settings["head_dim"]
    if keys.count("block_count") == layers_of_27b:
        scalar = keys.count("embedding_length") // keys.count("attention.head_count")
    return settings | {"query_pre_attn_scalar": scalar, NORMS_HAVE_ONE: True}


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = gguf_settings(keys, layers_of_27b=46)
    if keys.get("attention.sliding_window") is None:  # the first files leave it to the default
        del settings["sliding_window_pattern"]
    return settings


_KEYS = {
    **gguf.SLIDING_KEYS,
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
FAMILY = Family(
    {"gemma2": build},
    (Architecture("gemma2", "gemma2", gguf.POST_NORM_TENSORS, _gguf_settings, _KEYS),),
    Layout(stop_tokens=("<end_of_turn>",)),
)
