"""GGUF files from the `gguf` package's writer, converted from transformers as llama.cpp does it."""

import io
import json
import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from environment import ROOT
from gguf_blocks import Stored, encode
from vkq.checkpoints.gguf.parts import open_part
from vkq.checkpoints.gguf.tensors import locate_tensors

TEXTS = [
    "",
    " the sky",
    "café naïve Ærø cafe\u0301",
    "天空是蓝色的。空は青い",
    "👩‍🚀 1234567 it's WE'LL 3.14159",
    "a   b\n\n\tc \r\n" + " " * 37 + "d  1   22 ",
    "getHTTPName(x)/y; // <|im",
]
_FAMILIES = {
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "bitnet": "bitnet-b1.58",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "olmo3": "olmo2",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "lfm2_moe": "lfm2moe",
    "mixtral": "llama",
}
_PAIRED_ROPE = "llama", "mistral3", "granite", "granitemoe", "smollm3"
_NAMES = {"gpt2": "GPT2", "gemma2": "GEMMA2", "gemma3_text": "GEMMA3", "phi3": "PHI3"}
_NAMES |= {"olmo2": "OLMO2", "olmo3": "OLMO2", "qwen3_5_text": "QWEN35", "lfm2": "LFM2"}
_NAMES |= {"gemma4_text": "GEMMA4", "gpt_oss": "GPT_OSS"}
_NAMES |= {"qwen3_5_moe_text": "QWEN35MOE", "lfm2_moe": "LFM2MOE"}
_SUB_NORMS = {"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"}
_name_map = cache(gguf.get_tensor_name_map)


def write_gguf(path, metadata, tensors, **options) -> Path:
    """A key whose value is None is left out. Returns the first part."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    if "general.alignment" in metadata:
        writer.add_custom_alignment(metadata.pop("general.alignment"))
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)  # llama.cpp takes no other integers
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (type_id, data, weights) in tensors.items():
        # As int8, the bytes pass through whatever their type id.
        writer.add_tensor(name, data.view(np.int8), raw_shape=weights.shape, raw_dtype=type_id)
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def tensors_of(path):
    return locate_tensors([open_part(path)])


@dataclass
class Converted:
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    oracle: Any  # the transformers model, with the weights that the tensors stand for

    def write(self, path, metadata=None, tensors=None, **options) -> Path:
        """With these changes. None removes a key or a tensor."""
        kept = {name: t for name, t in (self.tensors | (tensors or {})).items() if t is not None}
        return write_gguf(path, self.metadata | (metadata or {}), kept, **options)

    def logits(self, ids) -> np.ndarray:
        import torch

        with torch.no_grad():
            return self.oracle(torch.tensor([list(ids)])).logits[0].numpy()


def convert(model, kind="F32", *, vocabulary_kind=None, architecture=None) -> Converted:
    """`kind` is one type, or a type for each of a block's layers."""
    import torch
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(
        str(model), dtype=torch.float32, attn_implementation="eager"
    )
    config = oracle.config
    family = _FAMILIES.get(config.model_type, config.model_type)
    metadata = {f"{architecture or family}.{key}": v for key, v in _settings(config).items()}
    metadata["general.architecture"] = architecture or family
    tensors = _gemma4_tensors(oracle) if family == "gemma4" else _longrope_tensors(config)
    for name, parameter in oracle.named_parameters():
        weights = parameter.detach().numpy()
        if family == "gpt-oss" and re.search(r"\.(mlp|sinks)", name):
            tensors |= _gpt_oss_tensors(name, weights, kind)
            continue
        if re.search(r"\.(experts|gate|router|shared_expert_gate)\.", name):
            tensors |= _expert_tensors(name, weights, kind)
            continue
        if ".linear_attn." in name:
            tensors |= _delta_net_tensor(name, weights, config, kind)
            continue
        stem, _, ending = name.rpartition(".")
        name = f"{_gguf_name(stem, config)}.{ending}"
        if weights.ndim == 3:
            tensors[name] = encode(weights[:, 0], "F32")
            continue
        if family == "gpt2" and name.startswith("blk."):
            weights = weights.T
        order = np.arange(len(weights))
        if family in _PAIRED_ROPE and (".attn_q." in name or ".attn_k." in name):
            size = oracle.model.layers[0].self_attn.head_dim
            head, row = np.divmod(order, size)
            order = head * size + row // 2 + row % 2 * (size // 2)
        if family.startswith(("gemma2", "gemma3", "qwen35")) and name.endswith("norm.weight"):
            tensors[name] = encode(weights + 1, "F32")
            continue
        if weights.ndim == 1 or name == "position_embd.weight":
            tensors[name] = encode(weights[order], "F32")
        else:
            own = kind if name.startswith("blk.") else vocabulary_kind or kind
            own = own[name.split(".")[2]] if isinstance(own, dict) else own
            tensors[name] = encode(weights[order], own)
        weights[order] = tensors[name].weights
    for name, buffer in oracle.named_buffers():
        if name.endswith("expert_bias"):
            tensors[f"blk.{name.split('.')[2]}.exp_probs_b.bias"] = encode(buffer.numpy(), "F32")
    return Converted(metadata, tensors, oracle)


def _gpt_oss_tensors(name, weights, kind):
    start, last = f"blk.{name.split('.')[2]}", name.split(".")[-1]
    if ".experts." not in name:
        stem = "attn_sinks.weight" if last == "sinks" else f"ffn_gate_inp.{last}"
        return {f"{start}.{stem}": encode(weights, "F32")}
    parts, tensors = last.split("_proj")[0].split("_"), {}
    for index, part in enumerate(parts):
        own = weights[..., index :: len(parts)]
        if last.endswith("bias"):
            tensors[f"{start}.ffn_{part}_exps.bias"] = encode(own, "F32")
            continue
        own = own.swapaxes(1, 2)
        stored = encode(own.reshape(-1, own.shape[2]), kind)
        own[:] = stored.weights.reshape(own.shape)
        tensors[f"{start}.ffn_{part}_exps.weight"] = stored._replace(weights=own)
    return tensors


def _expert_tensors(name, weights, kind):
    start = f"blk.{name.split('.')[2]}.ffn"
    if "shared_expert_gate" in name:
        return {f"{start}_gate_inp_shexp.weight": encode(weights[0], "F32")}
    if name.endswith("scale"):
        return {
            f"{start}_{'down_exps' if 'per_expert' in name else 'gate_inp'}.scale": encode(
                weights, "F32"
            )
        }
    if ".experts." not in name:
        return {f"{start}_gate_inp.weight": encode(weights, "F32")}
    parts, tensors = name.split(".")[-1].removesuffix("_proj").split("_"), {}
    for part, own in zip(parts, np.split(weights, len(parts), 1), strict=True):
        stored = encode(own.reshape(-1, own.shape[2]), kind)
        own[:] = stored.weights.reshape(own.shape)
        tensors[f"{start}_{part}_exps.weight"] = stored._replace(weights=own)
    return tensors


def tiled_heads(config, size):
    """GGUF has the first value head of every key head, then the second, and so on."""
    grouped = np.arange(config.linear_num_value_heads * size)
    return grouped.reshape(config.linear_num_key_heads, -1, size).swapaxes(0, 1).ravel()


def _delta_net_tensor(name, weights, config, kind):
    layer, part = name.split(".")[2:5:2]
    if part in ("A_log", "dt_bias"):
        stored = (-np.exp(weights) if part == "A_log" else weights)[tiled_heads(config, 1)]
        return {f"blk.{layer}.ssm_{'a' if part == 'A_log' else 'dt.bias'}": encode(stored, "F32")}
    name = f"{_gguf_name(name.removesuffix('.weight'), config)}.weight"
    if part == "norm":
        return {name: encode(weights, "F32")}
    values = tiled_heads(config, 1 if part[-2:] in ("_a", "_b") else config.linear_value_head_dim)
    before = len(weights) - len(values)
    order = np.s_[:, values] if part == "out_proj" else np.r_[:before, before + values]
    weights = weights[:, 0] if part == "conv1d" else weights
    stored = encode(np.ascontiguousarray(weights[order]), "F32" if part == "conv1d" else kind)
    weights[order] = stored.weights
    return {name: stored}


def _gguf_name(stem, config):
    if stem.split(".", 3)[-1] in _SUB_NORMS:
        _, _, layer, norm = stem.split(".", 3)
        return f"blk.{layer}.{_SUB_NORMS[norm]}"
    family = gguf.MODEL_ARCH[_NAMES.get(config.model_type, "QWEN3")]
    return _name_map(family, config.num_hidden_layers).get_name(stem)


def _settings(config):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return settings | {
            "feed_forward_length": 4 * config.hidden_size,
            "attention.layer_norm_epsilon": config.layer_norm_epsilon,
        }
    if config.model_type == "gemma4_text":
        return settings | _gemma4_settings(config)
    head_size = getattr(config, "head_dim", None)
    return settings | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": getattr(config, "norm_eps", 0) or config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        **_rope_settings(config.rope_parameters),
        **_own_settings(config),
        **_expert_settings(config),
    }


def _gemma4_settings(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    doubled = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
    widths = [config.intermediate_size << twice for twice in doubled]
    heads, sizes = [layer.num_key_value_heads for layer in layers], {}
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        sizes |= {key: layers[-1].head_dim, f"{key}_swa": layers[0].head_dim}
    return {
        "feed_forward_length": widths if any(doubled) else widths[0],
        "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind[0] == "s" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        **sizes,
        **_rope_settings(config.rope_parameters),
    }


def _gemma4_tensors(oracle):
    turns = oracle.model.rotary_emb.full_attention_inv_freq.numpy() > 0
    tensors = {"rope_freqs.weight": np.where(turns, 1, 1e30)}
    for index, layer in enumerate(oracle.model.layers):
        tensors[f"blk.{index}.layer_output_scale.weight"] = layer.layer_scalar.numpy()
    return {name: encode(tensor, "F32") for name, tensor in tensors.items()}


def _expert_settings(config):
    if not hasattr(config, "num_experts_per_tok"):
        return {}
    settings = {
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
    }
    if config.model_type == "lfm2_moe":
        settings |= {"leading_dense_block_count": config.num_dense_layers, "expert_gating_func": 2}
        settings["feed_forward_length"] = config.intermediate_size
    return settings


def _rope_settings(parameters):
    rope = parameters.get("full_attention", parameters)
    settings = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        }
    return settings


def _own_settings(config):
    rope = config.rope_parameters
    match config.model_type:
        case "gemma2":
            return {
                "attn_logit_softcapping": config.attn_logit_softcapping,
                "final_logit_softcapping": config.final_logit_softcapping,
            }
        case "gemma3_text" | "olmo3":
            slides = [kind == "sliding_attention" for kind in config.layer_types]
            return {"attention.sliding_window_pattern": slides}
        case "ministral":
            return {"attention.sliding_window": None}
        case "ministral3":
            return {
                "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
                "attention.temperature_scale": rope["llama_4_scaling_beta"],
            }
        case "granite" | "granitemoe":
            return {
                "attention.scale": config.attention_multiplier,
                "embedding_scale": config.embedding_multiplier,
                "residual_scale": config.residual_multiplier,
                "logit_scale": config.logits_scaling,
            }
        case "smollm3":
            return {"attention.rope_pattern": [bool(flag) for flag in config.no_rope_layers]}
        case "qwen3_5_text" | "qwen3_5_moe_text":
            return {
                "ssm.conv_kernel": config.linear_conv_kernel_dim,
                "ssm.state_size": config.linear_key_head_dim,
                "ssm.group_count": config.linear_num_key_heads,
                "ssm.time_step_rank": config.linear_num_value_heads,
                "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
                "full_attention_interval": config.layer_types.index("full_attention") + 1,
                "rope.dimension_count": int(rope["partial_rotary_factor"] * config.head_dim),
                "rope.dimension_sections": [11, 11, 10, 0],
            }
        case "lfm2" | "lfm2_moe":
            heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
            return {
                "attention.head_count_kv": heads,
                "feed_forward_length": 2 * config.intermediate_size // 3,
                "shortconv.l_cache": config.conv_L_cache,
            }
        case "phi3":
            original = config.original_max_position_embeddings
            growth = math.log(config.max_position_embeddings / original, original)
            rotated = int(rope["partial_rotary_factor"] * config.hidden_size)
            return {
                "rope.dimension_count": rotated // config.num_attention_heads,
                "rope.scaling.original_context_length": original,
                "rope.scaling.attn_factor": (1 + growth) ** 0.5 if "long_factor" in rope else None,
                "attention.sliding_window": config.sliding_window or 0,
            }
    return {}


def _longrope_tensors(config):
    rope = getattr(config, "rope_parameters", None) or {}
    return {
        f"rope_factors_{kind}.weight": encode(np.array(rope[f"{kind}_factor"]), "F32")
        for kind in ("long", "short")
        if f"{kind}_factor" in rope
    }


def bpe_metadata(tokenizer, pre):
    """Of a transformers tokenizer."""
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = {token["id"]: 3 if token["special"] else 4 for token in layout["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [added.get(index, 1) for index in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in layout["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def train_bpe(pre_tokenizer, normalizer=None, special=("<s>", "</s>"), size=600, **options):
    """Merges are learnt from unsplit text, so that any wrong cut changes the ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE(**options))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(special),
        initial_alphabet=alphabet,
        max_token_length=6,
        show_progress=False,
    )
    core.train_from_iterator(TEXTS, trainer)
    core.pre_tokenizer, core.decoder = pre_tokenizer, decoders.ByteLevel()
    if normalizer:
        core.normalizer = normalizer
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=special[0], eos_token=special[1]
    )


@cache
def train_sentence_piece(prefix=True, **options) -> bytes:
    """A tokenizer.model with Llama's settings."""
    import sentencepiece

    model = io.BytesIO()
    english = (ROOT / "LICENSE").read_text().splitlines()
    settings = {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "split_digits": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(english + TEXTS[:4] * 9),
        model_writer=model,
        add_dummy_prefix=prefix,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **settings | options,
    )
    return model.getvalue()


def split_by(pattern):
    from tokenizers import Regex, pre_tokenizers

    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def llama3_pattern():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    return TikTokenConverter().pattern
