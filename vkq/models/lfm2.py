"""LFM2: gated short convolutions, between layers of Qwen3's attention.

LFM2-MoE has a mixture of experts in all but its first layers.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from vkq.checkpoints import Architecture, Keys, Layout
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder, Routing, Tensor
from vkq.graph.graph import Graph
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.layers import (
    Weights,
    attend,
    convolve,
    gated_mlp,
    layers,
    linear,
    qkv,
    rms_norm,
    split_linear,
    vocabulary,
)
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import FULL, read_heads, read_layer_types
from vkq.weights.packed import round_up

_CONV = "conv"
_SIGMOID = 2  # as GGUF numbers the gating functions


def build(c: Config, w: Weights) -> Graph:
    tied = c.flag("tie_embedding", c.flag("tie_word_embeddings", True))
    c = c.with_values(rms_norm_eps=c.number("norm_eps", 1e-5), tie_word_embeddings=tied)
    c = c.with_defaults(rope_theta=1e6, max_position_embeddings=128000)
    attending = c.integers("full_attn_idxs") if c.values.get("full_attn_idxs") is not None else None
    is_conv = read_layer_types(c, _CONV, lambda i: attending is not None and i not in attending)
    size, is_mixture, g = read_heads(c).size, c.text("model_type") == "lfm2_moe", Builder()
    c = c if is_mixture else c.with_values(intermediate_size=_inner_size(c))
    rotary, (table, head) = read_rope(c, size), vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        h, own = (
            rms_norm(x, layer["operator_norm"], c),
            layer[_CONV if is_conv(index) else "self_attn"],
        )
        if is_conv(index):
            before, after, h = split_linear(h, own["in_proj"], dict.fromkeys("BCx", x.width))
            h = convolve(h * before, own["conv"], c.count("conv_L_cache", 3)) * after
        else:
            q, k, v = qkv(h, own, c)
            q, k = (
                rms_norm(q, own["q_layernorm"], c, size),
                rms_norm(k, own["k_layernorm"], c, size),
            )
            h = attend(q, k, v, c, rotary)
        x = x + linear(h, own["out_proj"], x.width)
        h, mlp = rms_norm(x, layer["ffn_norm"], c), layer["feed_forward"]
        if is_mixture and index >= c.integer("num_dense_layers", 2):
            x = x + experts.mixture(h, mlp, c, _route(h, mlp, c))
        else:
            x = x + gated_mlp(h, mlp, c)
    return g.graph(rms_norm(x, w["model.embedding_norm"], c).matmul(head), read_context(c))


def _route(x: Tensor, w: Weights, c: Config) -> Routing:
    count, _ = experts.read_experts(c)
    biased = c.flag("use_expert_bias", True)
    bias = w["expert_bias"].vector(count) if biased else np.zeros(count, np.float32)
    normalize, scale = c.flag("norm_topk_prob", True), c.number("routed_scaling_factor", 1)
    return experts.route(x, w, c, normalize=normalize, scale=scale, sigmoid_bias=bias)


def _inner_size(c: Config) -> int:
    size = c.count("block_ff_dim", c.count("intermediate_size", 12288))
    if not c.flag("block_auto_adjust_ff_dim", True):
        return size
    if c.values.get("block_ffn_dim_multiplier", 1) is None:
        return 2 * size // 3
    scaled = int(c.number("block_ffn_dim_multiplier", 1) * (2 * size // 3))
    return round_up(scaled, c.count("block_multiple_of", 256))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    """A layer with no heads of keys is a convolution."""
    counts = keys.layer_counts("attention.head_count_kv")
    if len(set(counts) - {0}) != 1:
        raise keys.refusal("attention.head_count_kv", "all layers of attention have as many")
    return gguf.decoder_settings(keys.with_value("attention.head_count_kv", max(counts))) | {
        "layer_types": [FULL if count else _CONV for count in counts],
        "norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


def _moe_gguf_settings(keys: Keys) -> dict[str, Any]:
    if keys.count("expert_gating_func", _SIGMOID) != _SIGMOID:
        raise keys.refusal("expert_gating_func", f"it is {_SIGMOID}, for a sigmoid")
    biased = any(name.endswith(".exp_probs_b.bias") for name in keys.tensors)
    return _gguf_settings(keys) | {"num_dense_layers": 0, "use_expert_bias": biased}


_LAYER_TENSORS = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
_LAYER_TENSORS |= {f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"}
_LAYER_TENSORS |= {f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}
_LAYER_TENSORS |= {"attn_output": "self_attn.out_proj", "ffn_gate": "feed_forward.gate_proj"}
_LAYER_TENSORS |= {"ffn_down": "feed_forward.down_proj", "ffn_up": "feed_forward.up_proj"}
_GGUF = Architecture(
    "lfm2",
    "lfm2",
    {
        **gguf.TENSORS,
        "token_embd_norm": "model.embedding_norm",
        "output_norm": "model.embedding_norm",
        **{f"blk.N.{a}": f"model.layers.N.{b}" for a, b in _LAYER_TENSORS.items()},
    },
    _gguf_settings,
    keys={"shortconv.l_cache": "conv_L_cache"},
    pre_tokenizer="lfm2",
)
_MOE_KEYS = {"expert_gating_func": None, "leading_dense_block_count": "num_dense_layers"}
_MOE_GGUF = replace(
    _GGUF,
    name="lfm2moe",
    model_type="lfm2_moe",
    tensors={**_GGUF.tensors, **experts.gguf_tensors("feed_forward")},
    settings=_moe_gguf_settings,
    keys={**_GGUF.keys, **experts.GGUF_KEYS, **_MOE_KEYS},
)
FAMILY = Family(
    {"lfm2": build, "lfm2_moe": build}, (_GGUF, _MOE_GGUF), Layout(renames=experts.NUMBERED)
)
