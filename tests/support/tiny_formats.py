"""Tiny low-bit checkpoints, each with a float twin that holds the same weights.

BitNet is packed by transformers. GPTQ and AWQ are laid out from their descriptions, with Python's
integers. `CASES` lists every architecture and format, for any backend to run.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from tiny_models import ARCHITECTURES, write_model


def write_case(folder, name) -> tuple[Path, Path]:
    """The checkpoint and its twin. With float activations, they give the same logits."""
    model_type, convert = CASES[name]
    if convert is None:
        return (write_model(folder, model_type),) * 2
    return write_converted(folder, model_type, convert)


def write_converted(folder, model_type, convert, **settings) -> tuple[Path, Path]:
    """`convert(weight, bias)` gives a layer's tensors, its true weight, and keys for the config."""
    from safetensors.numpy import load, save_file

    twin = write_model(Path(folder, "twin"), model_type, **settings)
    stored = shutil.copytree(twin, Path(folder, "stored"))
    floats = load((twin / "model.safetensors").read_bytes())
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        layer = name.removesuffix(".weight")
        parts, floats[name], config = convert(tensors.pop(name), floats.get(f"{layer}.bias"))
        tensors |= {f"{layer}.{key}": part for key, part in parts.items()}
    for path, arrays in (twin, floats), (stored, tensors):
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        save_file(arrays, path / "model.safetensors", {"format": "pt"})
    config = json.loads((stored / "config.json").read_text()) | config
    (stored / "config.json").write_text(json.dumps(config))
    return stored, twin


def bitnet(weight, bias, *, form="packed", **settings):
    import torch
    from transformers.integrations.bitnet import pack_weights

    scale = np.abs(weight).mean(keepdims=True)[0]
    values = np.rint(weight / scale).clip(-1, 1)
    config = {"quantization_config": {"quant_method": "bitnet", **settings}}
    if form in ("master", "multiplied"):
        parts = {"weight": weight if form == "master" else values * scale}
        return parts, values * scale, config if settings else {"is_bitnet_config": True}
    multiplies = settings.get("linear_class") == "autobitlinear"
    parts = {
        "weight": pack_weights(torch.tensor(values)).numpy() if form == "packed" else values,
        "weight_scale": scale if multiplies else 1 / scale,
    }
    if multiplies and bias is not None:
        parts["bias"] = bias / scale
    return parts, values * scale, config


def unpacked(weight, bias, *, binary=False, span=None):
    """One scale for each `span` of columns, as after training in shards."""
    values = np.sign(weight) * (binary or np.abs(weight) > 0.05)
    shards = np.arange(weight.shape[1]) // (span or weight.shape[1])
    weight = (values * (0.11 - 0.02 * shards)).astype(np.float16)
    return {"weight": weight}, weight.astype(np.float32), {}


def gptq(weight, bias, *, bits=4, group_size=32, sym=False, desc_act=False, version="gptq"):
    columns = weight.shape[1]
    groups = np.arange(columns) // (columns if group_size == -1 else group_size)
    if desc_act:
        groups = np.random.default_rng(len(weight)).permutation(groups)
    codes, zeros, scales, true = _round(weight, groups, bits, sym)
    parts = {
        "qweight": _words(codes, bits).T,
        "qzeros": _less_one(zeros.T, bits) if version == "gptq" else _words(zeros.T, bits),
        "scales": scales.T,
        "g_idx": groups.astype(np.int32),
        "bias": np.zeros(len(weight), np.float16) if bias is None else bias,
    }
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    settings |= {"quant_method": "gptq", "checkpoint_format": version}
    return parts, true, {"quantization_config": settings}


def awq(weight, bias, *, sym=False):
    codes, zeros, scales, true = _round(weight, np.arange(weight.shape[1]) // 64, 4, sym)
    order = [first + i for first in range(0, len(weight), 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    parts = {
        "qweight": _words(codes[order].T, 4),
        "qzeros": _words(zeros[order].T, 4),
        "scales": scales.T,
    }
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    return parts, true, {"quantization_config": settings | {"zero_point": not sym}}


def _round(weight, groups, bits, sym):
    top, members = 2**bits - 1, [weight[:, groups == g] for g in range(groups.max() + 1)]
    scales = np.stack([np.ptp(member, axis=1) / top for member in members], 1).astype(np.float16)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if not sym:
        zeros += np.random.default_rng(0).integers(-1, 2, zeros.shape)
        zeros[0], zeros[1] = 0, top
    wide = scales.astype(np.float32)[:, groups]
    codes = (np.rint(weight / wide).astype(int) + zeros[:, groups]).clip(0, top)
    return codes, zeros, scales, (wide * (codes - zeros[:, groups])).astype(np.float32)


def _less_one(zeros, bits):
    """GPTQModel subtracts from whole words, except at 3 bits, where fields straddle them."""
    if bits == 3:
        return _words((zeros - 1) % 8, 3)
    return _words(zeros, bits) - _words(np.ones_like(zeros), bits)


def _words(fields, bits):
    """Each row as one little-endian integer, cut into words."""
    rows = [sum(field << (bits * i) for i, field in enumerate(row)) for row in fields.tolist()]
    size = fields.shape[1] * bits // 8
    return np.array([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in rows])


_AUTO = {"linear_class": "autobitlinear"}
CASES = {
    **{model_type: (model_type, None) for model_type in ARCHITECTURES},
    "bitnet-packed": ("bitnet", partial(bitnet, **_AUTO, quantization_mode="offline")),
    "bitnet-bitlinear": ("bitnet", partial(bitnet, linear_class="bitlinear")),
    "bitnet-values": ("bitnet", partial(bitnet, form="values", **_AUTO)),
    "bitnet-master": (
        "bitnet",
        partial(bitnet, form="master", **_AUTO, quantization_mode="online"),
    ),
    "falcon-e-packed": ("llama", partial(bitnet, modules_to_not_convert=["lm_head"])),
    "falcon-e-master": ("llama", partial(bitnet, form="master")),
    "falcon-e-multiplied": ("llama", partial(bitnet, form="multiplied")),
    "unpacked-ternary": ("llama", unpacked),
    "unpacked-ternary-shards": ("llama", partial(unpacked, span=64)),
    "unpacked-binary": ("qwen3", partial(unpacked, binary=True, span=128)),
    "gptq2": ("llama", partial(gptq, bits=2, group_size=16)),
    "gptq3-act-order": ("mistral", partial(gptq, bits=3, desc_act=True, version="gptq_v2")),
    "gptq4-symmetric": ("qwen2", partial(gptq, group_size=128, sym=True, desc_act=True)),
    "gptq4-group96": ("llama", partial(gptq, group_size=96)),
    "gptq4-group256": ("qwen3", partial(gptq, group_size=256)),
    "gptq8-whole-row": ("llama", partial(gptq, bits=8, group_size=-1)),
    "awq": ("qwen2", awq),
}
