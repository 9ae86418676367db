"""GPT-2's tensors as transformers stores them, put the way that every other reader gives them."""

from dataclasses import replace

from vkq.checkpoints.safetensors.shards import Shards

_MASKS = (".attn.bias", ".attn.masked_bias")  # the causal mask, which old checkpoints store
_INPUTS_FIRST = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


def regularize(shards: Shards) -> Shards:
    """The original release also leaves "transformer." off its names."""
    tensors = {}
    for name, tensor in shards.tensors.items():
        if not name.endswith(_MASKS):
            prefix = "transformer." if name.startswith(("h.", "wte.", "wpe.", "ln_f.")) else ""
            tensors[prefix + name] = replace(tensor, transposed=name.endswith(_INPUTS_FIRST))
    return replace(shards, tensors=tensors)
