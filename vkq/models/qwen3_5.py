"""Qwen3.5 to 3.8: three layers of gated DeltaNet to each of gated attention."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from vkq.checkpoints import Architecture, Keys
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder, Tensor
from vkq.graph.graph import Drafter, Graph
from vkq.graph.ops import DeltaHeads, Rope, Rotary
from vkq.graph.state import DELTA_HEAD_SIZES
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.gemma2 import NORMS_HAVE_ONE, norm
from vkq.models.layers import (
    Weights,
    attend,
    convolve,
    gated_mlp,
    layers,
    linear,
    merged_linear,
    rms_norm,
    vocabulary,
)
from vkq.models.multimodal import LANGUAGE_MODEL, text_config
from vkq.models.rope import read_context, read_partial_rope
from vkq.models.settings import FULL, all_but_every, read_heads, read_layer_types

_LINEAR = "linear_attention"
_TILED = "linear_value_heads_tiled"  # vkq's own config key, for the order that GGUF gives them
_MTP_BLOCKS = "mtp_blocks_after_layers"  # and for how many of its blocks are not the model's layers
_BLOCK = re.compile(r"(?:model\.layers|blk)\.(\d{1,9})\.")
# The tensor that may hold each of these matrices beside another. GGUF's two get names of vkq's own,
# as Qwen3-Next's in_proj_qkvz and in_proj_ba have their rows in another order.
MERGED = {"query": "q_proj", "output_gate": "q_proj", "in_proj_qkv": "qkv_and_z"}
MERGED |= {"in_proj_z": "qkv_and_z", "in_proj_b": "b_and_a", "in_proj_a": "b_and_a"}

AddMlp = Callable[[Tensor, Tensor, Weights, Config], Tensor]


def _dense_mlp(x: Tensor, h: Tensor, w: Weights, c: Config) -> Tensor:
    return x + gated_mlp(h, w, c)


def build(c: Config, w: Weights, add_mlp: AddMlp = _dense_mlp) -> Graph:
    c = _with_defaults(c)
    c.choice("hidden_act", ("silu", "swish"))
    usual = all_but_every(c.count("full_attention_interval", 4))
    is_linear, g = read_layer_types(c, _LINEAR, usual), Builder()
    rotary = read_partial_rope(c, read_heads(c).size)
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        h = norm(x, layer["input_layernorm"], c)
        if is_linear(index):
            x = x + _delta_net(h, layer["linear_attn"], c)
        else:
            x = x + _gated_attention(h, layer["self_attn"], c, rotary)
        x = add_mlp(x, norm(x, layer["post_attention_layernorm"], c), layer["mlp"], c)
    w.checkpoint.leave_out(*(name for name in w.checkpoint.names if is_of_mtp(name, c)))
    return g.graph(norm(x, w["model.norm"], c).matmul(head), read_context(c))


def build_mtp(c: Config, w: Weights, model: Graph, add_mlp: AddMlp = _dense_mlp) -> Drafter | None:
    """One layer that takes a token and the hidden state before it, and predicts the next token."""
    c, own, layer = _with_defaults(c), w["mtp"], w["mtp.layers.0"]
    if _MTP_BLOCKS in c.values:
        own = layer = w["model.layers"][len(model.layers)]
    if not own["fc.weight"].exists:
        return None
    tables, width, g = model.vocabulary_projections(), model.hidden.width, Builder()
    ropes = model.body.find(Rope)
    rotary = ropes[0].rotary if ropes else read_partial_rope(c, read_heads(c).size)
    token, hidden = g.embed(tables[0], width), g.input(width)
    for _ in g.layers(1):
        x = norm(token, own["pre_fc_norm_embedding"], c)
        x = linear(x.concat(norm(hidden, own["pre_fc_norm_hidden"], c)), own["fc"], width)
        h = norm(x, layer["input_layernorm"], c)
        x = x + _gated_attention(h, layer["self_attn"], c, rotary)
        x = add_mlp(x, norm(x, layer["post_attention_layernorm"], c), layer["mlp"], c)
    graph = g.graph(norm(x, own["norm"], c).matmul(tables[-1]), model.max_context)
    # A convolution with only an earlier tap is a delay, so the state's slots keep the hidden state.
    delay = np.array([[1], [0]], np.float32).repeat(width, 1)
    from_model = norm(Builder().input(width), w["model.norm"], c).convolve(delay)
    from_draft = norm(Builder().input(width), own["norm"], c)
    return Drafter(graph, from_model.builder.link(hidden), from_draft.builder.link(hidden))


def is_of_mtp(tensor: str, c: Config) -> bool:
    if _MTP_BLOCKS in c.values and (block := _BLOCK.match(tensor)):
        return 0 <= int(block[1]) - c.count("num_hidden_layers") < c.count(_MTP_BLOCKS)
    return tensor.startswith("mtp.")


def _with_defaults(c: Config) -> Config:
    return c.with_defaults(head_dim=256, partial_rotary_factor=0.25, max_position_embeddings=32768)


def _gated_attention(x: Tensor, w: Weights, c: Config, rotary: Rotary) -> Tensor:
    heads, kv_heads, size = read_heads(c)
    rows = np.arange(2 * heads * size).reshape(heads, 2, size)  # each head's query, then its gate
    q, gate = merged_linear(
        x, w, "q_proj", query=rows[:, 0].ravel(), output_gate=rows[:, 1].ravel()
    )
    k, v = (linear(x, w[name], kv_heads * size) for name in ("k_proj", "v_proj"))
    q, k = norm(q, w["q_norm"], c, size), norm(k, w["k_norm"], c, size)
    return linear(attend(q, k, v, c, rotary) * gate.activate("sigmoid"), w["o_proj"], x.width)


def _delta_net(x: Tensor, w: Weights, c: Config) -> Tensor:
    heads = _delta_heads(c)
    rows = np.split(
        np.arange(heads.input_width + heads.values * heads.value_size), [heads.input_width]
    )
    qkv, z = merged_linear(x, w, "qkv_and_z", in_proj_qkv=rows[0], in_proj_z=rows[1])
    rows = np.split(np.arange(2 * heads.values), 2)
    b, a = merged_linear(x, w, "b_and_a", in_proj_b=rows[0], in_proj_a=rows[1])
    if w["A"].exists:  # as GGUF's converter leaves it
        rates = w["A"].vector(heads.values)
    else:
        rates = -np.exp(w["A_log"].vector(heads.values))
    qkv = convolve(qkv, w["conv1d"], c.count("linear_conv_kernel_dim", 4)).activate("silu")
    y = qkv.gated_delta(b, a, heads, rates, w["dt_bias"].vector(heads.values))
    y = rms_norm(y, w["norm"], c, heads.value_size) * z.activate("silu")
    return linear(y, w["out_proj"], x.width)


def _delta_heads(c: Config) -> DeltaHeads:
    counts = c.count("linear_num_key_heads", 16), c.count("linear_num_value_heads", 32)
    sizes = c.count("linear_key_head_dim", 128), c.count("linear_value_head_dim", 128)
    if counts[1] % counts[0] or not all(size in DELTA_HEAD_SIZES for size in sizes):
        raise ModelError(
            f"the linear attention in {c.source} is not supported: its value heads must be a "
            f"multiple of its key heads, and their sizes multiples of {DELTA_HEAD_SIZES.step} "
            f"up to {DELTA_HEAD_SIZES[-1]}"
        )
    return DeltaHeads(*counts, *sizes, tiled=c.flag(_TILED, False))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    """The last blocks may be for multi-token prediction."""
    settings, blocks = experts.gguf_settings(keys, partial_rope=True), keys.count("block_count")
    count = blocks - (keys.count(_DRAFTERS) if keys.has(_DRAFTERS) else 0)
    if count < blocks:
        settings[_MTP_BLOCKS] = blocks - count
    if keys.has(_RECURRENT):
        settings["layer_types"] = [
            _LINEAR if on else FULL for on in keys.layer_flags(_RECURRENT)[:count]
        ]
    return settings | {
        "num_hidden_layers": count,
        "partial_rotary_factor": keys.count("rope.dimension_count") / settings["head_dim"],
        "linear_value_head_dim": keys.count("ssm.inner_size") / keys.count("ssm.time_step_rank"),
        NORMS_HAVE_ONE: True,
        _TILED: True,
    }


_DRAFTERS, _RECURRENT = "nextn_predict_layers", "attention.recurrent_layers"
_DELTA_TENSORS = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_beta": "in_proj_b"}
_DELTA_TENSORS |= {"ssm_alpha": "in_proj_a", "attn_qkv_gate": "qkv_and_z", "ssm_a": "A"}
_DELTA_TENSORS |= {"ssm_beta_alpha": "b_and_a", "ssm_conv1d": "conv1d", "ssm_norm": "norm"}
_DELTA_TENSORS |= {"ssm_dt.bias": "dt_bias", "ssm_out": "out_proj"}
_MTP_TENSORS = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
_MTP_TENSORS["shared_head_norm"] = "norm"
GGUF = Architecture(
    "qwen35",
    "qwen3_5_text",
    {
        **gguf.TENSORS,
        "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
        **{f"blk.N.{a}": f"model.layers.N.linear_attn.{b}" for a, b in _DELTA_TENSORS.items()},
        **{f"blk.N.nextn.{a}": f"model.layers.N.{b}" for a, b in _MTP_TENSORS.items()},
    },
    _gguf_settings,
    keys={
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.time_step_rank": "linear_num_value_heads",
        # The sections tell which position each pair turns by. In text, all positions are equal.
        **dict.fromkeys(["rope.dimension_sections", "ssm.inner_size", _DRAFTERS, _RECURRENT]),
    },
    pre_tokenizer="qwen35",
)
FAMILY = Family(
    {"qwen3_5_text": build, "qwen3_5": lambda c, w: build(text_config(c, tied=False), w)},
    (GGUF,),
    replace(LANGUAGE_MODEL, skipped_prefixes=("model.visual.",), stop_tokens=("<|im_end|>",)),
    {
        "qwen3_5_text": build_mtp,
        "qwen3_5": lambda c, w, model: build_mtp(text_config(c, tied=False), w, model),
    },
)
