"""Phi-3 and Phi-4: Llama with stacked matrices, RoPE on part of each head, and LongRoPE."""

from typing import Any

from vkq.checkpoints import Architecture, Keys, Layout
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, layers, linear, rms_norm, split_linear, vocabulary
from vkq.models.rope import read_partial_rope, rope_settings
from vkq.models.settings import read_activation, read_heads, read_window


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    c = c.with_defaults(original_max_position_embeddings=4096)
    (heads, kv_heads, size), inner = read_heads(c), c.count("intermediate_size")
    qkv_rows = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    rotary, window = read_partial_rope(_with_longrope_named(c), size), read_window(c, default=None)
    activation, g = read_activation(c, "hidden_act", "silu"), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for _, layer in layers(g, w["model.layers"], c):
        h = rms_norm(x, layer["input_layernorm"], c)
        q, k, v = split_linear(h, layer["self_attn.qkv_proj"], qkv_rows)
        h = attend(q, k, v, c, rotary, window=window)
        x = x + linear(h, layer["self_attn.o_proj"], x.width)
        h = rms_norm(x, layer["post_attention_layernorm"], c)
        gate, up = split_linear(h, layer["mlp.gate_up_proj"], {"gate": inner, "up": inner})
        x = x + linear(gate.activate(activation) * up, layer["mlp.down_proj"], x.width)
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, c.count("max_position_embeddings"))


def _with_longrope_named(c: Config) -> Config:
    """The config with LongRoPE under its present name.

    The first Phi-3 configs call LongRoPE "su" or "yarn".
    """
    rope = rope_settings(c)
    if rope.text("rope_type", rope.text("type", "default")) not in ("su", "yarn"):
        return c
    return c.with_values(rope_scaling=rope.values | {"rope_type": "longrope"})


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = gguf.decoder_settings(keys, partial_rope=True)
    rotated = keys.count("rope.dimension_count", settings["head_dim"])
    settings["partial_rotary_factor"] = rotated / settings["head_dim"]
    if "rope_factors_long.weight" in keys.tensors:
        settings["rope_parameters"] = {
            "rope_type": "longrope",
            "rope_theta": keys.number("rope.freq_base", 10000),
            "long_factor": keys.factors("rope_factors_long.weight", rotated // 2),
            "short_factor": keys.factors("rope_factors_short.weight", rotated // 2),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
        }
    elif keys.number("rope.scaling.attn_factor", 1) != 1:
        raise keys.refusal("rope.scaling.attn_factor", "it is 1, or comes with LongRoPE's factors")
    return settings


_GGUF = Architecture(
    "phi3",
    "phi3",
    {
        **gguf.TENSORS,
        "blk.N.attn_qkv": "model.layers.N.self_attn.qkv_proj",
        "blk.N.ffn_up": "model.layers.N.mlp.gate_up_proj",
    },
    _gguf_settings,
    keys={
        "attention.sliding_window": "sliding_window",
        "rope.scaling.original_context_length": "original_max_position_embeddings",
        "rope.scaling.attn_factor": None,
    },
    rstrip_tokens=("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
)
FAMILY = Family({"phi3": build}, (_GGUF,), Layout(stop_tokens=("<|end|>",)))
