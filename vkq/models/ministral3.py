"""Ministral 3: Llama with queries that grow with their position, past the original context."""

from typing import Any

import numpy as np

from vkq.checkpoints import Architecture, Keys
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import gguf, mistral
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.multimodal import LANGUAGE_MODEL, text_config
from vkq.models.rope import read_context, read_rope, rope_settings
from vkq.models.settings import read_heads, read_window

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}
_LONGEST_CONTEXT = 1 << 24  # the queries' factors take a number for each position


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(rope_parameters=_DEFAULT_ROPE, max_position_embeddings=262144)
    c = c.with_defaults(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    rotary, window = read_rope(c, read_heads(c).size), read_window(c, default=None)
    factors, g = _query_factors(c), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for _, layer in layers(g, w["model.layers"], c):
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), layer["self_attn"], c)
        h = attend(q * g.embed_position(factors), k, v, c, rotary, window=window)
        x = x + linear(h, layer["self_attn.o_proj"], x.width)
        x = x + gated_mlp(rms_norm(x, layer["post_attention_layernorm"], c), layer["mlp"], c)
    return g.graph(rms_norm(x, w["model.norm"], c).matmul(head), len(factors))


def _build_multimodal(c: Config, w: Weights) -> Graph:
    """The mistral3 wrapper holds a Ministral 3, or in Mistral Small 3.1 and 3.2 a Mistral."""
    text = text_config(c)
    is_mistral = text.choice("model_type", ("mistral", "ministral3")) == "mistral"
    return mistral.build(text, w) if is_mistral else build(text, w)


def _query_factors(c: Config) -> np.ndarray:
    rope, context = rope_settings(c), read_context(c)
    if context > _LONGEST_CONTEXT:
        raise ModelError(
            f"max_position_embeddings in {c.source} must be at most {_LONGEST_CONTEXT}"
        )
    beta = rope.number("llama_4_scaling_beta") if rope.values.get("llama_4_scaling_beta") else 0
    original = min(rope.count("original_max_position_embeddings", context), context)
    return (1 + beta * np.log1p(np.arange(context) // original)).astype(np.float32)[:, None]


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = gguf.decoder_settings(keys)
    rope = settings["rope_parameters"]
    if keys.has("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier")}
    if keys.has("attention.temperature_scale"):
        original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
        rope["original_max_position_embeddings"] = original
        rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale")
    return settings


_KEYS = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
FAMILY = Family(
    {"ministral3": build, "mistral3": _build_multimodal},
    (
        Architecture(
            "mistral3", "ministral3", gguf.TENSORS, _gguf_settings, _KEYS, paired_rope=True
        ),
    ),
    LANGUAGE_MODEL,
)
