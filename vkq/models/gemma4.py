"""Gemma 4: Gemma 3 with norms of values, wider heads in global layers, and a factor for each layer.

E2B and E4B also give each layer an embedding of its own, and their last layers share KV caches.
26B-A4B has a mixture of experts beside each MLP.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from vkq.checkpoints import Architecture, Keys
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder, Stored, Tensor
from vkq.graph.graph import Graph
from vkq.graph.ops import Rotary
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, gated_mlp, layers, linear, rms_norm, vocabulary
from vkq.models.multimodal import LANGUAGE_MODEL, text_config
from vkq.models.rope import read_rope_of_kind
from vkq.models.settings import FULL, SLIDING, read_activation, read_cap, read_heads, read_sliding

_OWN_WIDTH = "hidden_size_per_layer_input"
_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def build(c: Config, w: Weights) -> Graph:
    c = _with_defaults(c)
    count, own_width, g = c.count("num_hidden_layers"), c.integer(_OWN_WIDTH), Builder()
    slides, bias = read_sliding(c, lambda i: (i + 1) % 6 != 0), c.flag("attention_bias", False)
    kinds = [SLIDING if slides(i) and i < count - 1 else FULL for i in range(count)]
    unshared = count - c.integer("num_kv_shared_layers", 0)
    if not 0 < unshared <= count or set(kinds[:unshared]) != set(kinds):
        raise ModelError(
            f"num_kv_shared_layers in {c.source} must leave a layer of each type its own cache"
        )
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    own_inputs = _inputs_of_layers(x, w["model"], c) if own_width else None
    x = x * x.width**0.5
    caches: dict[str, Stored] = {}
    rotaries: dict[tuple[str, int], Rotary] = {}
    for index, layer in layers(g, w["model.layers"], c):
        kind, attention = kinds[index], layer["self_attn"]
        own = _layer_config(c, index, kind, is_shared=index >= unshared)
        heads, _, size = read_heads(own)
        rotary = rotaries.setdefault((kind, size), read_rope_of_kind(c, kind, size))
        h = rms_norm(x, layer["input_layernorm"], c)
        q = linear(h, attention["q_proj"], heads * size, bias)
        if index < unshared:
            caches[kind] = _store(h, attention, own, kind, rotary)
        else:  # files may hold weights for these, which nothing uses
            for name in "k_proj", "v_proj", "k_norm":
                attention[name].leave_out()
        if (cache := caches[kind].cache).head_size != size or heads % cache.kv_heads:
            raise ModelError(f"layer {index} in {c.source} does not fit the cache that it shares")
        q = rms_norm(q, attention["q_norm"], c, size).rope(rotary, size)
        h = linear(q.attend_to(caches[kind], scale=1), attention["o_proj"], x.width, bias)
        x = x + rms_norm(h, layer["post_attention_layernorm"], c)
        h = gated_mlp(rms_norm(x, layer["pre_feedforward_layernorm"], c), layer["mlp"], own)
        if c.flag("enable_moe_block", False):
            h = rms_norm(h, layer["post_feedforward_layernorm_1"], c) + _mixture(x, layer, c)
        x = x + rms_norm(h, layer["post_feedforward_layernorm"], c)
        if own_inputs:
            h = linear(x, layer["per_layer_input_gate"], own_width)
            h = h.activate(read_activation(c, "hidden_act", ""))
            h = h * own_inputs.columns(index * own_width, own_width)
            h = linear(h, layer["per_layer_projection"], x.width)
            x = x + rms_norm(h, layer["post_per_layer_input_norm"], c)
        if layer["layer_scalar"].exists:
            x = x * layer["layer_scalar"].vector(1).item()
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    logits = logits.soft_cap(read_cap(c, "final_logit_softcapping"))
    return g.graph(logits, c.count("max_position_embeddings"))


def build_unified(c: Config, w: Weights) -> Graph:
    """The 12B's text model, which differs only in its defaults."""
    c = c.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return build(c.with_values(**{_OWN_WIDTH: 0}), w)


def _store(h: Tensor, w: Weights, c: Config, kind: str, rotary: Rotary) -> Stored:
    (_, kv_heads, size), bias = read_heads(c), c.flag("attention_bias", False)
    k = v = linear(h, w["k_proj"], kv_heads * size, bias)
    if kind == SLIDING or not c.flag("attention_k_eq_v", False):
        v = linear(h, w["v_proj"], kv_heads * size, bias)
    k = rms_norm(k, w["k_norm"], c, size).rope(rotary, size)
    v = v.norm(np.ones(size, np.float32), c.number("rms_norm_eps", 1e-6))
    return k.store(v, size, c.count("sliding_window") if kind == SLIDING else None)


def _mixture(x: Tensor, w: Weights, c: Config) -> Tensor:
    count, used = experts.read_experts(c.with_values(num_experts_per_tok=c.count("top_k_experts")))
    h = x.norm(w["router.scale"].vector(x.width) * x.width**-0.5, c.number("rms_norm_eps", 1e-6))
    scales = w["router.per_expert_scale"].vector(count)
    routing = experts.scores(h, w["router.proj"], count).route(used, scale=scales)
    h = experts.mixture(rms_norm(x, w["pre_feedforward_layernorm_2"], c), w, c, routing)
    return rms_norm(h, w["post_feedforward_layernorm_2"], c)


def _inputs_of_layers(embedded: Tensor, w: Weights, c: Config) -> Tensor:
    """Every layer's own input, side by side, from the embedding before it is scaled."""
    size, half = c.count(_OWN_WIDTH), 0.5**0.5
    width = size * c.count("num_hidden_layers")
    table = w["embed_tokens_per_layer"].projection(c.count("vocab_size"), width)
    looked_up = embedded.builder.embed(table, width, on_host=True) * (half * size**0.5)
    gain = half * w["per_layer_projection_norm.weight"].vector(size)
    projected = linear(embedded, w["per_layer_model_projection"], width)
    return looked_up + projected.norm(gain, c.number("rms_norm_eps", 1e-6))


def _with_defaults(c: Config) -> Config:
    if c.text("use_bidirectional_attention", "vision") != "vision":
        raise ModelError(f"{c.source} sets use_bidirectional_attention: use a model that generates")
    c = c.with_defaults(vocab_size=262144, hidden_size=2304, intermediate_size=9216)
    c = c.with_defaults(num_hidden_layers=30, num_attention_heads=8, num_key_value_heads=4)
    c = c.with_defaults(head_dim=256, max_position_embeddings=131072, sliding_window=512)
    c = c.with_defaults(tie_word_embeddings=True, rope_parameters=_ROPE)
    return c.with_values(
        hidden_act=c.text("hidden_activation", "gelu_pytorch_tanh"),
        **{_OWN_WIDTH: c.values.get(_OWN_WIDTH, 256) or 0},
    )


def _layer_config(c: Config, index: int, kind: str, is_shared: bool) -> Config:
    """One layer's sizes. The first configs have keys for global layers, and later ones a table."""
    if is_shared and c.flag("use_double_wide_mlp", False):
        c = c.with_values(intermediate_size=2 * c.count("intermediate_size"))
    if "per_layer_config" in c.values:
        table = c.section("per_layer_config")
        keys = (key for key in table.values if key.isdecimal() and int(key) == index)
        return c.with_values(**table.section(next(keys, "")).values)
    if kind == FULL and c.flag("attention_k_eq_v", False):
        heads = c.count("num_global_key_value_heads", c.count("num_key_value_heads"))
        c = c.with_values(num_key_value_heads=heads)
    return c.with_values(head_dim=c.count("global_head_dim", 512)) if kind == FULL else c


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    slides = keys.layer_flags("attention.sliding_window_pattern")
    inner, kv_heads = map(keys.layer_counts, ("feed_forward_length", "attention.head_count_kv"))
    local_size = keys.count("attention.key_length_swa")
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        if keys.count(key, local_size) != local_size:
            raise keys.refusal(key, f"it equals the head size, {local_size}")
    if slides[-1]:
        raise keys.refusal("attention.sliding_window_pattern", "the last layer is global")
    first = keys.with_value("feed_forward_length", inner[0])
    settings = gguf.decoder_settings(first.with_value("attention.head_count_kv", kv_heads[0]))
    local_rope = {"rope_theta": keys.number("rope.freq_base_swa", 1e4)}
    sizes = [local_size if sliding else settings["head_dim"] for sliding in slides]
    return {
        **settings,
        **gguf.sliding_settings(keys),
        _OWN_WIDTH: 0,  # unless a key says
        "enable_moe_block": keys.has("expert_count"),
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in keys.tensors,
        "rope_parameters": {SLIDING: local_rope, FULL: settings["rope_parameters"]},
        "per_layer_config": {
            str(index): {"head_dim": size, "num_key_value_heads": heads, "intermediate_size": width}
            for index, (size, heads, width) in enumerate(zip(sizes, kv_heads, inner, strict=True))
        },
    }


_GGUF = Architecture(
    "gemma4",
    "gemma4_text",
    {
        **gguf.POST_NORM_TENSORS,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "blk.N.inp_gate": "model.layers.N.per_layer_input_gate",
        "blk.N.proj": "model.layers.N.per_layer_projection",
        "blk.N.post_norm": "model.layers.N.post_per_layer_input_norm",
        "blk.N.layer_output_scale.weight": "model.layers.N.layer_scalar",
        "blk.N.ffn_gate_inp": "model.layers.N.router.proj",
        "blk.N.ffn_gate_inp.scale": "model.layers.N.router.scale",
        "blk.N.ffn_down_exps.scale": "model.layers.N.router.per_expert_scale",
        "blk.N.pre_ffw_norm_2": "model.layers.N.pre_feedforward_layernorm_2",
        "blk.N.post_ffw_norm_1": "model.layers.N.post_feedforward_layernorm_1",
        "blk.N.post_ffw_norm_2": "model.layers.N.post_feedforward_layernorm_2",
        **{
            f"blk.N.ffn_{part}_exps": f"model.layers.N.experts.{part}_proj"
            for part in ("gate", "up", "gate_up", "down")
        },
    },
    _gguf_settings,
    keys={
        **gguf.SLIDING_KEYS,
        **experts.GGUF_KEYS,
        "expert_used_count": "top_k_experts",
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"]),
        **dict.fromkeys(["rope.dimension_count_swa", "rope.freq_base_swa"]),
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": _OWN_WIDTH,
        "final_logit_softcapping": "final_logit_softcapping",
    },
)
_TOWERS = "vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder"
FAMILY = Family(
    {
        "gemma4_text": build,
        "gemma4": lambda c, w: build(text_config(c), w),
        "gemma4_unified_text": build_unified,
        "gemma4_unified": lambda c, w: build_unified(text_config(c), w),
    },
    (_GGUF,),
    replace(
        LANGUAGE_MODEL,
        skipped_prefixes=tuple(f"{top}{tower}." for tower in _TOWERS for top in ("", "model.")),
        stop_tokens=("<turn|>",),
    ),
)
