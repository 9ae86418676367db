"""Llama: RMS norms, grouped-query attention with RoPE, and a gated MLP."""

from collections.abc import Callable
from typing import Any

from vkq.checkpoints import Architecture, Keys
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder, Tensor
from vkq.graph.graph import Graph
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import read_heads

_WINDOW = "attention.sliding_window"


def build(
    c: Config,
    w: Weights,
    window: Callable[[int], int | None] = lambda index: None,
    mlp: Callable[[Tensor, Weights], Tensor] | None = None,
) -> Graph:
    bias, mlp_bias = c.flag("attention_bias", False), c.flag("mlp_bias", False)
    rotary, g = read_rope(c, read_heads(c).size), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), layer["self_attn"], c, bias)
        h = attend(q, k, v, c, rotary, window=window(index))
        x = x + linear(h, layer["self_attn.o_proj"], x.width, bias)
        h = rms_norm(x, layer["post_attention_layernorm"], c)
        x = x + (mlp(h, layer["mlp"]) if mlp else gated_mlp(h, layer["mlp"], c, mlp_bias))
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, read_context(c, 2048))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    """Mistral is llama in GGUF, with a window, and Mixtral is llama with experts."""
    settings = gguf.decoder_settings(keys)
    if keys.has(_WINDOW) and keys.count(_WINDOW) < keys.count("context_length"):
        settings |= {"model_type": "mistral", "sliding_window": keys.count(_WINDOW)}
    return settings | ({"model_type": "mixtral"} if keys.has("expert_count") else {})


_GGUF = Architecture(
    "llama",
    "llama",
    gguf.TENSORS | experts.gguf_tensors(),
    _gguf_settings,
    {_WINDOW: None, **experts.GGUF_KEYS},
    paired_rope=True,
)
FAMILY = Family({"llama": build}, (_GGUF,))
