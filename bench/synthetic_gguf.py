"""Writes a Llama GGUF of random blocks, for timing llama.cpp on a shape that vkq also times."""

from functools import cache
from pathlib import Path

import gguf
import numpy as np

from vkq.tools.random_weights import Shape

HEAD_TYPE = "Q4_0"
# The bytes of a block that hold f16 scales. Random ones would give infinities.
_SCALE_BYTES = {"Q1_0": slice(0, 2), "Q4_0": slice(0, 2), "Q2_K": slice(80, 84)}
_NAMES = {
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "out": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


def bits_of(kind: str) -> float:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return 8 * size / weights


def write_gguf(path: Path, shape: Shape, kind: str) -> None:
    rng = np.random.default_rng(0)

    @cache  # layers may repeat values: each still has its own memory on the device
    def blocks(rows: int, columns: int, name: str) -> np.ndarray:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        data = rng.integers(0, 256, (rows * columns // weights, size), np.uint8)
        scales = _SCALE_BYTES[name]
        data[:, scales] = np.full((scales.stop - scales.start) // 2, 2e-4, "<f2").view(np.uint8)
        return data.reshape(rows, -1)

    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "block_count": shape.layers,
        "context_length": 8192,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.inner,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "rope.dimension_count": shape.hidden // shape.heads,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    norms = ["output_norm"]
    matrices = dict.fromkeys(["token_embd", "output"], (shape.vocabulary, shape.hidden, HEAD_TYPE))
    for layer in range(shape.layers):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        matrices |= {
            f"blk.{layer}.{_NAMES[n]}": (*size, kind) for n, size in shape.matrices.items()
        }
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(shape.hidden, np.float32))
    for name, spec in matrices.items():
        writer.add_tensor(
            f"{name}.weight", blocks(*spec), raw_dtype=gguf.GGMLQuantizationType[spec[2]]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
