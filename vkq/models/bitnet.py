"""BitNet b1.58: Llama with squared ReLU, and a norm before each output projection."""

from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models.layers import (
    Weights,
    attend,
    gate_and_up,
    layers,
    linear,
    qkv,
    rms_norm,
    vocabulary,
)
from vkq.models.rope import read_rope
from vkq.models.settings import read_heads


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(hidden_act="relu2", rms_norm_eps=1e-5, rope_theta=5e5)
    bias, rotary, g = c.flag("attention_bias", False), read_rope(c, read_heads(c).size), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for _, layer in layers(g, w["model.layers"], c):
        attention, mlp = layer["self_attn"], layer["mlp"]
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), attention, c, bias)
        h = rms_norm(attend(q, k, v, c, rotary), attention["attn_sub_norm"], c)
        x = x + linear(h, attention["o_proj"], x.width, bias)
        h = gate_and_up(rms_norm(x, layer["post_attention_layernorm"], c), mlp, c)
        x = x + linear(rms_norm(h, mlp["ffn_sub_norm"], c), mlp["down_proj"], x.width)
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, c.count("max_position_embeddings", 2048))
