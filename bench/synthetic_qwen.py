"""Writes a Qwen3.5 GGUF of random Q2_0 blocks, with an MTP block after its layers."""

import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from vkq.checkpoints.gguf.tensor_types import Q2_0_ID

_HEAD, _DELTA_HEAD, _TAPS, _PERIOD = 256, 128, 4, 4
_ROTATION = 1024  # Ternary Bonsai 2 27B's block


class QwenShape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    key_heads: int  # of the linear attention
    value_heads: int
    vocabulary: int = 248320


QWEN_SHAPES = {
    "qwen35-27b": QwenShape(64, 5120, 17408, 24, 4, 16, 48),
    "qwen35-9b": QwenShape(32, 4096, 12288, 16, 4, 16, 32),
    "qwen35-2b": QwenShape(24, 2048, 6144, 8, 2, 16, 16),
    "tiny": QwenShape(4, 256, 256, 2, 1, 1, 32, 512),  # to try a script where there is no GPU
}


def write_qwen(path: Path, shape: QwenShape, rotated: bool = False) -> None:
    writer, rng = gguf.GGUFWriter(path, "qwen35"), np.random.default_rng(0)
    for key, value in _keys(shape).items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")

    @cache  # layers may repeat values: each still has its own memory on the device
    def ternary(rows: int, columns: int) -> np.ndarray:
        codes = np.array([byte for byte in range(256) if not byte & byte >> 1 & 0x55], np.uint8)
        blocks = codes[rng.integers(0, len(codes), (rows * columns // 64, 18), np.uint8)]
        # If a row's scales were equal, vkq would keep just one, and read less than a real file has.
        scales = columns**-0.5 * rng.uniform(0.8, 1.2, (len(blocks), 1))
        blocks[:, :2] = scales.astype("<f2").view(np.uint8)
        return blocks.view(np.int8).ravel()

    tensors = _tensors(shape, rng)
    if rotated:
        for key, value in _rotation_keys(tensors, shape.layers).items():
            writer.add_key_value(f"prism.hadamard.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, ternary(*tensor), raw_shape=tensor, raw_dtype=Q2_0_ID)
        else:
            writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _keys(shape: QwenShape) -> dict[str, int]:
    return {
        "block_count": shape.layers + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": _PERIOD,
        "context_length": 65536,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": _HEAD,
        "rope.dimension_count": _HEAD // 4,
        "ssm.conv_kernel": _TAPS,
        "ssm.state_size": _DELTA_HEAD,
        "ssm.group_count": shape.key_heads,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * _DELTA_HEAD,
    }


def _rotation_keys(tensors: dict[str, Any], layers: int) -> dict[str, Any]:
    """Rotates what Bonsai 2 does. Random weights need no change to go with it."""
    unrotated = "token_embd", "ssm_alpha", "ssm_beta", f"blk.{layers}."
    columns = {
        name: tensor[1]
        for name, tensor in tensors.items()
        if isinstance(tensor, tuple) and not any(part in name for part in unrotated)
    }
    widths = sorted(set(columns.values()))
    return {
        "version": 1,
        "block_size": math.gcd(_ROTATION, *widths),
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.random.default_rng(0).choice([-1, 1], sum(widths)).tolist(),
        "weight_names": list(columns),
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }


def _tensors(shape: QwenShape, rng: np.random.Generator) -> dict[str, tuple[int, int] | np.ndarray]:
    """The shape of each matrix, and the values of everything else."""
    width, gain = shape.hidden, np.ones(shape.hidden)
    queries, keys = shape.heads * _HEAD, shape.kv_heads * _HEAD
    values = shape.value_heads * _DELTA_HEAD
    channels = values + 2 * shape.key_heads * _DELTA_HEAD
    every = {"attn_norm": gain, "post_attention_norm": gain, "ffn_down": (width, shape.inner)}
    every |= dict.fromkeys(["ffn_gate", "ffn_up"], (shape.inner, width))
    full = {"attn_q": (2 * queries, width), "attn_output": (width, queries)}
    full |= dict.fromkeys(["attn_k", "attn_v"], (keys, width))
    full |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], np.ones(_HEAD))
    linear = {"attn_qkv": (channels, width), "attn_gate": (values, width)}
    linear |= {"ssm_out": (width, values), "ssm_norm": np.ones(_DELTA_HEAD)}
    linear |= dict.fromkeys(["ssm_alpha", "ssm_beta"], (shape.value_heads, width))
    linear["ssm_conv1d"] = rng.normal(0, 0.5, (channels, _TAPS))
    mtp = dict.fromkeys(["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], gain)
    mtp["nextn.eh_proj"] = width, 2 * width

    tensors = dict.fromkeys(["token_embd.weight", "output.weight"], (shape.vocabulary, width))
    tensors["output_norm.weight"] = gain
    for block in range(shape.layers + 1):
        own = full | mtp if block == shape.layers else linear if (block + 1) % _PERIOD else full
        tensors |= {f"blk.{block}.{name}.weight": one for name, one in (every | own).items()}
        if own is linear:
            tensors[f"blk.{block}.ssm_a"] = -np.geomspace(0.05, 2, shape.value_heads)
            tensors[f"blk.{block}.ssm_dt.bias"] = np.zeros(shape.value_heads)
    return tensors
