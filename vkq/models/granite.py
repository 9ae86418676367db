"""Granite: Llama with multipliers on the embedding, the scores, each sublayer and the logits.

Granite MoE has a mixture of experts in every layer.
"""

from dataclasses import replace
from typing import Any

from vkq.checkpoints import Architecture, Keys, Layout
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import read_heads


def build(c: Config, w: Weights) -> Graph:
    bias, mlp_bias = c.flag("attention_bias", False), c.flag("mlp_bias", False)
    scale, residual = c.number("attention_multiplier", 1), c.number("residual_multiplier", 1)
    rotary, g = read_rope(c, read_heads(c).size), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size")) * c.number("embedding_multiplier", 1)
    for _, layer in layers(g, w["model.layers"], c):
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), layer["self_attn"], c, bias)
        h = attend(q, k, v, c, rotary, scale=scale)
        x = x + linear(h, layer["self_attn.o_proj"], x.width, bias) * residual
        h = rms_norm(x, layer["post_attention_layernorm"], c)
        if c.text("model_type") == "granitemoe":
            routing = experts.route(h, layer["mlp"], c, scale=residual)
            x = x + experts.mixture(h, layer["mlp"], c, routing)
        else:
            x = x + gated_mlp(h, layer["mlp"], c, mlp_bias) * residual
    logits = rms_norm(x, w["model.norm"], c).matmul(head) * (1 / c.number("logits_scaling", 1))
    return g.graph(logits, read_context(c, 2048))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    if keys.get("rope.scaling.finetuned") is False:  # Granite's files use it to turn RoPE off
        raise keys.refusal("rope.scaling.finetuned", "attention uses RoPE")
    settings = gguf.decoder_settings(keys)
    return settings | {"attention_multiplier": settings["head_dim"] ** -0.5}  # unless a key says


_GGUF = Architecture(
    "granite",
    "granite",
    gguf.TENSORS,
    _gguf_settings,
    keys={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
    paired_rope=True,
)
_MOE_GGUF = replace(
    _GGUF,
    name="granitemoe",
    model_type="granitemoe",
    tensors=gguf.TENSORS | experts.gguf_tensors(),
    keys={**_GGUF.keys, **experts.GGUF_KEYS},
)
_MOE_NAMES = {".block_sparse_moe.": ".mlp.", ".router.layer.": ".gate.", ".router.": ".gate."}
_MOE_NAMES |= {".input_linear.": ".experts.gate_up_proj.", ".output_linear.": ".experts.down_proj."}
FAMILY = Family(
    {"granite": build, "granitemoe": build}, (_GGUF, _MOE_GGUF), Layout(renames=_MOE_NAMES)
)
