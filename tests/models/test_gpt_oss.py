"""gpt-oss with its experts in MXFP4. test_mixtures.py has it in floats."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gguf_files import convert
from matrices import relative_error
from running import IDS, NUMPY, graph_of, logits_in_steps
from tiny_models import oracle_logits, write_model
from vkq.errors import ModelError
from vkq.graph.ops import ExpertMatmul
from vkq.graph.passes.fuse import fuse

METHOD = {"quantization_config": {"quant_method": "mxfp4"}}


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A config and tensors in MXFP4, and a folder with transformers' decoding of them."""
    twin = write_model(tmp_path_factory.mktemp("twin"), "gpt_oss", tokenizer=False)
    config = json.loads((twin / "config.json").read_text())
    floats = {name: t.clone() for name, t in load_file(twin / "model.safetensors").items()}
    tensors, random = dict(floats), torch.Generator().manual_seed(0)
    for name in [name for name in floats if name.endswith("_proj")]:
        count, columns, rows = tensors.pop(name).shape
        codes = torch.randint(256, (count, rows, columns // 32, 16), generator=random).byte()
        exponents = torch.randint(121, 125, codes.shape[:3], generator=random).byte()
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
        floats[name] = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
    return config | METHOD, tensors, write(twin, config, floats)


def error_of(graph, expected, backend=NUMPY):
    return max(map(relative_error, logits_in_steps(backend, graph, IDS[:36], [35, 1]), expected))


@pytest.mark.parametrize("device", ["numpy", "vulkan", "cuda"])
def test_safetensors_keep_their_size_and_give_transformers_logits(
    request, packed, tmp_path, device
):
    get, (config, tensors, twin) = request.getfixturevalue, packed
    backend = {"cuda": lambda: get("cuda"), "vulkan": lambda: get("open_vulkan")("dot")}
    graph = graph_of(write(tmp_path, config, tensors), act_bits=16)
    matrices = [op.projection.matrix for op in graph.body.find(ExpertMatmul)]
    assert {8 * m.nbytes / m.shape[0] / m.shape[1] for m in matrices} == {4.25}
    assert len(fuse(graph).layers[0].ops) == 8
    expected = oracle_logits(twin, IDS[:36])
    assert error_of(graph, expected, backend.get(device, lambda: NUMPY)()) < 1e-2


def test_a_gguf_file_gives_transformers_logits(packed, tmp_path):
    converted = convert(packed[2], "MXFP4")
    graph = graph_of(converted.write(tmp_path / "model.gguf"), act_bits=16)
    assert error_of(graph, converted.logits(IDS[:36])) < 1e-2


def test_what_cannot_run_is_refused(packed, tmp_path):
    (config, tensors, _), name = packed, "model.layers.0.mlp.experts.down_proj_scales"
    for settings, scales, message in [
        ({"swiglu_limit": 5}, tensors[name], "swiglu_limit"),
        ({}, tensors[name][1:], "16 bytes for each"),
        ({}, tensors[name] | 255, "NaN"),
    ]:
        with pytest.raises(ModelError, match=message):
            folder = write(tmp_path, config | settings, tensors | {name: scales.clone()})
            logits_in_steps(NUMPY, graph_of(folder), IDS[:1], [1])
