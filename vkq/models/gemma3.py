"""Gemma 3: Gemma 2 with norms of queries and keys, and five sliding layers to each global one."""

from dataclasses import replace
from functools import partial

from vkq.checkpoints import Architecture
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import gemma2, gguf
from vkq.models.family import Family
from vkq.models.gemma2 import norm
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, vocabulary
from vkq.models.multimodal import LANGUAGE_MODEL, text_config
from vkq.models.rope import read_local_and_global_rope
from vkq.models.settings import all_but_every, read_cap, read_heads, read_sliding, read_window


def build(c: Config, w: Weights) -> Graph:
    c = gemma2.with_defaults(c)
    c = c.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    bias, size = c.flag("attention_bias", False), read_heads(c).size
    scale, slides = c.number("query_pre_attn_scalar") ** -0.5, read_sliding(c, all_but_every(6))
    local_rope, global_rope = read_local_and_global_rope(c, size, local_theta=1e4)
    local_window, g = read_window(c), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size")) * c.count("hidden_size") ** 0.5
    for index, layer in layers(g, w["model.layers"], c):
        attention = layer["self_attn"]
        rotary, window = (local_rope, local_window) if slides(index) else (global_rope, None)
        q, k, v = qkv(norm(x, layer["input_layernorm"], c), attention, c, bias)
        q, k = norm(q, attention["q_norm"], c, size), norm(k, attention["k_norm"], c, size)
        h = attend(q, k, v, c, rotary, window=window, scale=scale)
        h = linear(h, attention["o_proj"], x.width, bias)
        x = x + norm(h, layer["post_attention_layernorm"], c)
        h = gated_mlp(norm(x, layer["pre_feedforward_layernorm"], c), layer["mlp"], c)
        x = x + norm(h, layer["post_feedforward_layernorm"], c)
    logits = norm(x, w["model.norm"], c).matmul(head)
    logits = logits.soft_cap(read_cap(c, "final_logit_softcapping"))
    return g.graph(logits, c.count("max_position_embeddings"))


_GGUF = Architecture(
    "gemma3",
    "gemma3_text",
    gguf.POST_NORM_TENSORS,
    partial(gemma2.gguf_settings, layers_of_27b=62),
    keys={
        **gguf.SLIDING_KEYS,
        "rope.freq_base_swa": "rope_local_base_freq",
        "final_logit_softcapping": "final_logit_softcapping",
    },
)
FAMILY = Family(
    {"gemma3_text": build, "gemma3": lambda c, w: build(text_config(c), w)},
    (_GGUF,),
    replace(LANGUAGE_MODEL, stop_tokens=("<end_of_turn>",)),
)
