"""GGUF files from the `gguf` package's writer, converted from transformers as llama.cpp does it."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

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
_FAMILIES = {"mistral": "llama", "bitnet": "bitnet-b1.58"}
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

    oracle = AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32)
    config = oracle.config
    family = _FAMILIES.get(config.model_type, config.model_type)
    metadata = {f"{architecture or family}.{key}": v for key, v in _settings(config).items()}
    metadata["general.architecture"] = architecture or family
    tensors = {}
    for name, parameter in oracle.named_parameters():
        stem, _, ending = name.rpartition(".")
        name = f"{_gguf_name(stem, config)}.{ending}"
        weights = parameter.detach().numpy()
        if family == "gpt2" and name.startswith("blk."):
            weights = weights.T
        order = np.arange(len(weights))
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            head, row = np.divmod(order, config.head_dim)
            order = head * config.head_dim + row // 2 + row % 2 * (config.head_dim // 2)
        if weights.ndim == 1 or name == "position_embd.weight":
            tensors[name] = encode(weights[order], "F32")
        else:
            own = kind if name.startswith("blk.") else vocabulary_kind or kind
            own = own[name.split(".")[2]] if isinstance(own, dict) else own
            tensors[name] = encode(weights[order], own)
        weights[order] = tensors[name].weights
    return Converted(metadata, tensors, oracle)


def _gguf_name(stem, config):
    if stem.split(".", 3)[-1] in _SUB_NORMS:
        _, _, layer, norm = stem.split(".", 3)
        return f"blk.{layer}.{_SUB_NORMS[norm]}"
    family = gguf.MODEL_ARCH.GPT2 if config.model_type == "gpt2" else gguf.MODEL_ARCH.QWEN3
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
    head_size = getattr(config, "head_dim", None)
    return settings | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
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


def split_by(pattern):
    from tokenizers import Regex, pre_tokenizers

    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def llama3_pattern():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    return TikTokenConverter().pattern
