"""BitNet b1.58: Llama with squared ReLU, and a norm before each output projection."""

import logging
from dataclasses import replace
from typing import Any

from vkq.checkpoints import Architecture, Keys
from vkq.checkpoints.config import Config
from vkq.graph.builder import Builder
from vkq.graph.graph import Graph
from vkq.models import gguf
from vkq.models.family import Family
from vkq.models.layers import (
    Weights,
    attend,
    gate_and_up,
    layers,
    linear,
    qkv,
    rms_norm,
    vocabulary,
)
from vkq.models.rope import read_context, read_rope
from vkq.models.settings import read_heads

_END_OF_TURN = "<|eot_id|>"
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)

_log = logging.getLogger("vkq")


def build(c: Config, w: Weights) -> Graph:
    c = c.with_defaults(hidden_act="relu2", rms_norm_eps=1e-5, rope_theta=5e5)
    bias, rotary, g = c.flag("attention_bias", False), read_rope(c, read_heads(c).size), Builder()
    table, head = vocabulary(w["model.embed_tokens"], w["lm_head"], c)
    x = g.embed(table, c.count("hidden_size"))
    for _, layer in layers(g, w["model.layers"], c):
        attention, mlp = layer["self_attn"], layer["mlp"]
        q, k, v = qkv(rms_norm(x, layer["input_layernorm"], c), attention, c, bias)
        h = rms_norm(attend(q, k, v, c, rotary), attention["attn_sub_norm"], c)
        x = x + linear(h, attention["o_proj"], x.width, bias)
        h = gate_and_up(rms_norm(x, layer["post_attention_layernorm"], c), mlp, c)
        x = x + linear(rms_norm(h, mlp["ffn_sub_norm"], c), mlp["down_proj"], x.width)
    logits = rms_norm(x, w["model.norm"], c).matmul(head)
    return g.graph(logits, read_context(c, 2048))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    """The config, with an activation.

    No key gives the activation, so it follows from the model's generation.
    """
    settings = gguf.decoder_settings(keys)
    if not _is_2b_4t(keys.metadata):
        _log.warning("this BitNet file names no activation: using SiLU, as the first BitNets do")
        return settings | {"hidden_act": "silu"}
    _log.warning("this BitNet file names no activation: using ReLU², as BitNet b1.58 2B-4T does")
    return settings | {"hidden_act": "relu2"}


def _with_repaired_tokenizer(metadata: Config) -> Config:
    """Mends what the published files leave out or get wrong, and reports each repair."""
    tokens = metadata.texts("tokenizer.ggml.tokens", [])
    if not _is_2b_4t(metadata) or not tokens:
        return metadata
    repairs: dict[str, Any] = {}
    if metadata.text("tokenizer.ggml.pre", "default") == "default":
        _log.warning("this BitNet file names no pre-tokenizer: using llama-bpe")
        repairs["tokenizer.ggml.pre"] = "llama-bpe"
    if _END_OF_TURN in tokens:
        template = metadata.text("tokenizer.chat_template", "")
        if not template or "BITNETAssistant" in template:
            _log.warning("this BitNet file's chat template is missing or stale: using the model's")
            repairs["tokenizer.chat_template"] = _TEMPLATE
        ends = [metadata.values.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot")]
        if tokens.index(_END_OF_TURN) not in ends:
            _log.warning("this BitNet file names no end of turn: stopping at %s too", _END_OF_TURN)
            repairs["tokenizer.ggml.eot_token_id"] = tokens.index(_END_OF_TURN)
    return Config(metadata.values | repairs, metadata.source)


def _is_2b_4t(metadata: Config) -> bool:
    """Whether this is BitNet b1.58 2B-4T.

    Converters give both generations the same names. The first has a SentencePiece vocabulary.
    """
    vocabulary = metadata.text("tokenizer.ggml.model", "")
    if vocabulary in ("llama", "gpt2"):
        return vocabulary == "gpt2"
    return metadata.text("general.architecture") != "bitnet"


_GGUF = Architecture(
    "bitnet",
    "bitnet",
    {
        **gguf.TENSORS,
        "blk.N.attn_sub_norm": "model.layers.N.self_attn.attn_sub_norm",
        "blk.N.ffn_sub_norm": "model.layers.N.mlp.ffn_sub_norm",
    },
    _gguf_settings,
    token_scale=True,
    # bitnet.cpp's lookup types depend on tile sizes that were fixed when it was compiled.
    refused_types={38: "(TL1): use the model's I2_S file", 39: "(TL2): use the model's I2_S file"},
    repair=_with_repaired_tokenizer,
)
_NAMES = "bitnet", "bitnet-b1.58", "bitnet-25"
FAMILY = Family({"bitnet": build}, tuple(replace(_GGUF, name=name) for name in _NAMES))
