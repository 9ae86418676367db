"""OLMo 2: norms after each sublayer, and over all heads of Q and K. OLMo 3: with sliding layers."""

from typing import Any

from vkq.checkpoints import Architecture, Keys
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.rope import read_context, read_local_and_global_rope, read_rope
from vkq.models.settings import all_but_every, read_heads, read_sliding, read_window


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(rms_norm_eps=1e-5)
    bias, slides = c.flag("attention_bias", False), read_sliding(c, all_but_every(1))
    local_rope, global_rope = read_local_and_global_rope(c, read_heads(c).size)
    if c.text("model_type") == "olmo2":  # which has neither windows nor a RoPE for each layer
        global_rope, slides = read_rope(c, read_heads(c).size), all_but_every(1)
    local_window, g = read_window(c), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        attention = layer["self_attn"]
        rotary, window = (local_rope, local_window) if slides(index) else (global_rope, None)
        q, k, v = qkv(x, attention, c, bias)
        q, k = rms_norm(q, attention["q_norm"], c), rms_norm(k, attention["k_norm"], c)
        h = linear(attend(q, k, v, c, rotary, window=window), attention["o_proj"], x.width, bias)
        x = x + rms_norm(h, layer["post_attention_layernorm"], c)
        x = x + rms_norm(gated_mlp(x, layer["mlp"], c), layer["post_feedforward_layernorm"], c)
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, read_context(c, 2048))


def _build_olmo3(c: Config, w: Weights) -> Graph:
    return build(c.with_defaults(rope_theta=5e5, sliding_window_pattern=4), w)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    """The config of OLMo 2 or 3.

    Both generations are olmo2 in GGUF. The window tells them apart.
    """
    model_type = "olmo3" if keys.has("attention.sliding_window") else "olmo2"
    return gguf.decoder_settings(keys) | gguf.sliding_settings(keys) | {"model_type": model_type}


_KEYS = gguf.SLIDING_KEYS | {"rope.freq_base_swa": "rope_local_base_freq"}
FAMILY = Family(
    {"olmo2": build, "olmo3": _build_olmo3},
    (Architecture("olmo2", "olmo2", gguf.POST_NORM_TENSORS, _gguf_settings, _KEYS),),
)
