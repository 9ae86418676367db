"""SmolLM3: Llama with no RoPE in every fourth layer."""

from collections.abc import Callable

from vkq.checkpoints import Architecture
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import gguf
from vkq.models.family import Family
from vkq.models.layers import Weights, attend, gated_mlp, layers, linear, qkv, rms_norm, vocabulary
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import all_but_every, read_heads, read_sliding, read_window


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    bias, mlp_bias = c.flag("attention_bias", False), c.flag("mlp_bias", False)
    has_rope = _layers_with_rope(c)
    slides = read_sliding(c, lambda index: not has_rope(index))
    has_windows = c.flag("use_sliding_window", False) or c.texts("layer_types", [])
    window = read_window(c, default=None) if has_windows else None
    rope, g = read_rope(c, read_heads(c).size), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for index, layer in layers(g, w["model.layers"], c):
        rotary = rope if has_rope(index) else None
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), layer["self_attn"], c, bias)
        h = attend(q, k, v, c, rotary, window=window if slides(index) else None)
        x = x + linear(h, layer["self_attn.o_proj"], x.width, bias)
        h = rms_norm(x, layer["post_attention_layernorm"], c)
        x = x + gated_mlp(h, layer["mlp"], c, mlp_bias)
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, read_context(c, 32768))


def _layers_with_rope(c: Config) -> Callable[[int], bool]:
    """Whether each layer uses RoPE.

    Despite its name, no_rope_layers has a 1 for each layer that does use RoPE.
    """
    if c.values.get("no_rope_layers") is None:
        return all_but_every(c.count("no_rope_layer_interval", 4))
    return c.flags("no_rope_layers", c.count("num_hidden_layers")).__getitem__


_GGUF = Architecture(
    "smollm3",
    "smollm3",
    gguf.TENSORS,
    gguf.decoder_settings,
    keys={"attention.rope_pattern": "no_rope_layers"},
    paired_rope=True,
)
FAMILY = Family({"smollm3": build}, (_GGUF,))
