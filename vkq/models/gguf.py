"""The tensor names and the keys that most decoders share in GGUF, in Hugging Face's terms."""

from typing import Any

from vkq.checkpoints import Keys
from vkq.models.settings import FULL, SLIDING

TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.N.attn_norm": "model.layers.N.input_layernorm",
    "blk.N.attn_q": "model.layers.N.self_attn.q_proj",
    "blk.N.attn_k": "model.layers.N.self_attn.k_proj",
    "blk.N.attn_v": "model.layers.N.self_attn.v_proj",
    "blk.N.attn_q_norm": "model.layers.N.self_attn.q_norm",
    "blk.N.attn_k_norm": "model.layers.N.self_attn.k_norm",
    "blk.N.attn_output": "model.layers.N.self_attn.o_proj",
    "blk.N.ffn_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.ffn_gate": "model.layers.N.mlp.gate_proj",
    "blk.N.ffn_up": "model.layers.N.mlp.up_proj",
    "blk.N.ffn_down": "model.layers.N.mlp.down_proj",
}
# For families that normalize the output of each sublayer.
POST_NORM_TENSORS = TENSORS | {
    "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.ffn_norm": "model.layers.N.pre_feedforward_layernorm",
    "blk.N.post_ffw_norm": "model.layers.N.post_feedforward_layernorm",
}

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SLIDING_KEYS = {_WINDOW: None, _PATTERN: None}  # for families that call `sliding_settings`

_ROPE_FACTORS = "rope_freqs.weight"
_YARN_KEYS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


def decoder_settings(keys: Keys, *, partial_rope: bool = False) -> dict[str, Any]:
    """The config of a decoder with RMS norms, RoPE and a gated MLP."""
    heads = keys.count("attention.head_count")
    head_size = keys.count("attention.key_length", keys.count("embedding_length") // heads)
    for key in "attention.value_length", *([] if partial_rope else ["rope.dimension_count"]):
        if keys.count(key, head_size) != head_size:
            raise keys.refusal(key, f"it equals the head size, {head_size}")
    return {
        "intermediate_size": keys.count("feed_forward_length"),
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, keys.count("rope.dimension_count", head_size) // 2),
        "attention_bias": "blk.0.attn_q.bias" in keys.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in keys.tensors,
    }


def sliding_settings(keys: Keys) -> dict[str, Any]:
    """The window, and which layers slide. Where a file gives no pattern, the family's own holds."""
    if not keys.has(_WINDOW):
        return {"sliding_window_pattern": 1}
    settings: dict[str, Any] = {"sliding_window": keys.count(_WINDOW)}
    if isinstance(keys.get(_PATTERN), list):
        settings["layer_types"] = [SLIDING if on else FULL for on in keys.layer_flags(_PATTERN)]
    elif keys.get(_PATTERN) is not None:
        settings["sliding_window_pattern"] = keys.count(_PATTERN)
    return settings


def _rope(keys: Keys, pairs: int) -> dict[str, Any]:
    kind = keys.text("rope.scaling.type", "linear")  # old files give a factor alone
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", "it is none, linear or yarn")
    given = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.has(key)]
    factor = keys.number(given[0]) if given and kind != "none" else 1.0
    rope: dict[str, Any] = {"rope_theta": keys.number("rope.freq_base", 10000)}
    if _ROPE_FACTORS in keys.tensors:
        if kind == "yarn":
            raise keys.refusal("rope.scaling.type", f"YaRN is not combined with {_ROPE_FACTORS}")
        factors = [factor * divisor for divisor in keys.factors(_ROPE_FACTORS, pairs)]
        return rope | {"rope_type": "factors", "factors": factors}
    if kind != "yarn":
        return rope | {"rope_type": "linear", "factor": factor}
    original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    rope |= {name: keys.number(key) for name, key in _YARN_KEYS.items() if keys.has(key)}
    if keys.get("rope.scaling.yarn_truncate") is False:
        rope["truncate"] = False
    return rope | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
    }
