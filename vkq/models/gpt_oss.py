"""gpt-oss: attention with sinks, a window in every other layer, and experts with a clamped gate."""

from typing import Any

from vkq.checkpoints import Architecture, Keys, Layout
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.graph.ops import SWIGLU_ALPHA, SWIGLU_LIMIT
from vkq.models import experts, gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import all_but_every, read_heads, read_sliding, read_window

_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}


def build(c: Config, w: Weights) -> Graph:
    c = _with_defaults(c)
    (heads, _, size), (count, used) = read_heads(c), experts.read_experts(c)
    bias, slides = c.flag("attention_bias", True), read_sliding(c, all_but_every(2))
    rotary, g = read_rope(c, size), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        attention, window = layer["self_attn"], read_window(c, 128) if slides(index) else None
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), attention, c, bias)
        q, k = q.rope(rotary, size), k.rope(rotary, size)
        h = q.attend(k, v, size, window=window, sinks=attention["sinks"].vector(heads))
        x = x + linear(h, attention["o_proj"], x.width, bias)
        h, mlp = rms_norm(x, layer["post_attention_layernorm"], c), layer["mlp"]
        routing = experts.scores(h, mlp["router"], count, bias=True).route(used)
        gate, up = experts.gate_and_up(h, mlp, c, routing, bias=True, interleaved=True)
        x = x + experts.down(gate.clamped_swiglu(up), mlp, x.width, routing, bias=True)
    return g.graph(rms_norm(x, w["model.norm"], c).matmul(head), read_context(c))


def _with_defaults(c: Config) -> Config:
    for key, value in ("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT):
        if c.number(key, value) != value:
            raise ModelError(f"{key} in {c.source} is not supported: use a model with {value}")
    c = c.with_defaults(vocab_size=201088, hidden_size=2880, intermediate_size=2880, head_dim=64)
    c = c.with_defaults(num_hidden_layers=36, num_attention_heads=64, num_key_value_heads=8)
    c = c.with_defaults(num_experts=128, num_experts_per_tok=4, rms_norm_eps=1e-5)
    c = c.with_defaults(max_position_embeddings=131072, rope_theta=150000)
    return c.with_defaults(rope_parameters=_YARN | {"truncate": False})


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = experts.gguf_settings(keys) | gguf.sliding_settings(keys)
    if keys.get("rope.scaling.yarn_truncate") is None:  # the first files cannot say so
        settings["rope_parameters"]["truncate"] = False
    return settings


_GGUF = Architecture(
    "gpt-oss",
    "gpt_oss",
    {
        **gguf.TENSORS,
        **experts.gguf_tensors(),
        "blk.N.ffn_gate_inp": "model.layers.N.mlp.router",
        "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
        "blk.N.attn_sinks.weight": "model.layers.N.self_attn.sinks",
    },
    _gguf_settings,
    keys={**gguf.SLIDING_KEYS, **experts.GGUF_KEYS},
    pre_tokenizer="gpt-4o",
)
_LAYOUT = Layout(
    renames={"_proj_bias": "_proj.bias"},
    transposed_endings=("experts.gate_up_proj.weight", "experts.down_proj.weight"),
    stop_tokens=("<|return|>", "<|call|>"),
)
FAMILY = Family({"gpt_oss": build}, (_GGUF,), _LAYOUT)
