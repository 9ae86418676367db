"""Qwen2: Llama with biases on Q, K and V. Qwen3: with a norm of each query and key instead.

Qwen3-MoE has a mixture of experts in some layers, or in all.
"""

from collections.abc import Callable

from vkq.checkpoints import Architecture
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import read_heads, read_sliding, read_window


def build(c: Config, w: Weights) -> Graph:
    kind = c.text("model_type")
    is_qwen3, is_mixture = kind != "qwen2", kind == "qwen3_moe"
    c = c.with_defaults(max_position_embeddings=32768, head_dim=128 if kind == "qwen3" else None)
    c = c.with_values(max_window_layers=0) if is_mixture else c
    bias, size = is_qwen3 and c.flag("attention_bias", False), read_heads(c).size
    rotary, window, g = read_rope(c, size), _windows(c), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        attention = layer["self_attn"]
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), attention, c, bias or not is_qwen3)
        if is_qwen3:
            q = rms_norm(q, attention["q_norm"], c, size)
            k = rms_norm(k, attention["k_norm"], c, size)
        h = attend(q, k, v, c, rotary, window=window(index))
        x = x + linear(h, attention["o_proj"], x.width, bias)
        h, mlp = rms_norm(x, layer["post_attention_layernorm"], c), layer["mlp"]
        if is_mixture and _has_experts(c, index):
            routing = experts.route(h, mlp, c, normalize=c.flag("norm_topk_prob", False))
            x = x + experts.mixture(h, mlp, c, routing)
        else:
            x = x + gated_mlp(h, mlp, c)
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, read_context(c))


def _windows(config: Config) -> Callable[[int], int | None]:
    window = read_window(config) if config.flag("use_sliding_window", False) else None
    first = config.integer("max_window_layers", 28)
    slides = read_sliding(config, lambda index: index >= first)
    return lambda index: window if slides(index) else None


def _has_experts(config: Config, index: int) -> bool:
    dense = config.with_defaults(mlp_only_layers=[]).integers("mlp_only_layers")
    return index not in dense and (index + 1) % config.count("decoder_sparse_step", 1) == 0


_GGUF = [
    Architecture(name, name, gguf.TENSORS, gguf.decoder_settings, pre_tokenizer="qwen2")
    for name in ("qwen2", "qwen3")
]
_MOE_GGUF = Architecture(
    "qwen3moe",
    "qwen3_moe",
    gguf.TENSORS | experts.gguf_tensors(),
    lambda keys: experts.gguf_settings(keys) | {"norm_topk_prob": True},
    experts.GGUF_KEYS,
    pre_tokenizer="qwen2",
)
FAMILY = Family(dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], build), (*_GGUF, _MOE_GGUF))
