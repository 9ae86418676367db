"""Tiny Qwen3.5 models with an MTP head, and that head on transformers' own layer as an oracle."""

from copy import deepcopy
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from gguf_blocks import encode
from gguf_files import convert
from tiny_models import write_model

_GGUF_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_GGUF_NAMES["norm"] = "shared_head_norm"


def write_with_mtp(folder, error, model_type="qwen3_5_text", **settings) -> Path:
    """The head's layer is a copy of the model's last, and takes the embedding as it is.

    So it is right if the first layer adds nothing and the head ignores the hidden state. `error`
    scales both.
    """
    path = write_model(folder, model_type, **settings) / "model.safetensors"
    tensors, rng = load_file(path), np.random.default_rng(0)
    table = tensors["model.embed_tokens.weight"]
    table /= np.sqrt(np.square(table).mean(1, keepdims=True))
    for name, weights in list(tensors.items()):
        if ".layers.0." in name and ("out_proj" in name or "down_proj" in name):
            weights *= error
        if ".layers.1." in name:
            tensors[name.replace("model.layers.1.", "mtp.layers.0.")] = weights.copy()
    width = table.shape[1]
    own = {"fc": np.c_[np.eye(width), rng.normal(0, width**-0.5, (width, width))]}
    own["norm"] = tensors["model.norm.weight"] + error * rng.uniform(-1, 1, width)
    own["pre_fc_norm_embedding"] = error * rng.uniform(-1, 1, width)
    own["pre_fc_norm_hidden"] = error * rng.uniform(0.5, 1.5, width) - 1  # a gain is 1 + this
    tensors |= {f"mtp.{name}.weight": array.astype(np.float32) for name, array in own.items()}
    save_file(tensors, path, {"format": "pt"})
    return Path(folder)


def as_gguf(folder, kind="F32"):
    """As `convert`, with the head as one more block."""
    converted, tensors = convert(folder, kind), load_file(folder / "model.safetensors")
    last = {name: tensor for name, tensor in converted.tensors.items() if ".1." in name}
    converted.tensors |= {name.replace(".1.", ".2."): tensor for name, tensor in last.items()}
    for name, stem in _GGUF_NAMES.items():
        weights = tensors[f"mtp.{name}.weight"]
        stored = encode(weights, kind) if name == "fc" else encode(weights + 1, "F32")
        converted.tensors[f"blk.2.nextn.{stem}.weight"] = stored
    family = converted.metadata["general.architecture"]
    converted.metadata |= {f"{family}.block_count": 3, f"{family}.nextn_predict_layers": 1}
    return converted


def oracle_drafts(folder, ids, count):
    """The head's greedy guesses at what follows `ids`."""
    import torch
    from transformers import AutoModelForCausalLM

    whole = AutoModelForCausalLM.from_pretrained(str(folder), attn_implementation="eager")
    model, stored = whole.model, load_file(folder / "model.safetensors")

    def norm(name, x):
        own = deepcopy(model.norm)
        own.weight.data = torch.tensor(stored[f"mtp.{name}.weight"])
        return own(x)

    ids = list(ids)
    with torch.no_grad():
        hidden = model(torch.tensor([ids[:-1]])).last_hidden_state
        hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        for _ in range(count):
            tokens = norm("pre_fc_norm_embedding", model.embed_tokens(torch.tensor([ids])))
            x = torch.cat([tokens, norm("pre_fc_norm_hidden", hidden)], 2)
            x = x @ torch.tensor(stored["mtp.fc.weight"]).T
            angles = model.rotary_emb(x, torch.arange(len(ids)).expand(3, 1, -1))
            mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1)
            x = model.layers[1](x, position_embeddings=angles, attention_mask=mask)
            hidden = torch.cat([hidden, norm("norm", x[:, -1:])], 1)
            ids.append(int(whole.lm_head(hidden[0, -1]).argmax()))
    return ids[-count:]
