"""Each family with a mixture of experts, against transformers."""

from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM

from gguf_files import convert
from matrices import relative_error
from running import IDS as MANY_IDS
from running import NUMPY, graph_of, logits_in_steps
from tiny_models import MIXTURES, oracle_logits, write_model
from vkq.cli import main
from vkq.graph.passes.fuse import fuse
from vkq.quantize import describe
from vkq.weights.dense import DenseMatrix

IDS = MANY_IDS[:40]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def write(model_type):
        folder = write_model(tmp_path_factory.mktemp(model_type), model_type, tokenizer=False)
        return folder, oracle_logits(folder, IDS)

    return write


def errors(model, expected, backend=NUMPY, **precision):
    got = logits_in_steps(backend, graph_of(model, **precision), IDS, [39, 1])
    return list(map(relative_error, got, expected))


@pytest.mark.parametrize("model_type", MIXTURES)
def test_safetensors_and_gguf_give_transformers_logits(tiny, tmp_path, model_type):
    folder, expected = tiny(model_type)
    assert max(errors(folder, expected)) < 1e-2
    # Published files have other names than transformers' modules, or a tensor for each expert.
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.config.save_pretrained(tmp_path)
    save_model(model, tmp_path / "model.safetensors")
    assert max(errors(tmp_path, expected)) < 1e-2
    converted = convert(folder, "Q8_0")
    file = converted.write(tmp_path / "model.gguf")
    assert max(errors(file, converted.logits(IDS), act_bits=16)) < 1e-2


@pytest.mark.parametrize(
    ("device", "model_type"), [("vulkan", "qwen3_5_moe_text"), ("cuda", "lfm2_moe")]
)
def test_devices_agree_with_transformers(request, tiny, device, model_type):
    get = request.getfixturevalue
    backend = get("open_vulkan")("dot") if device == "vulkan" else get("cuda")
    assert max(errors(*tiny(model_type), backend)) < 1e-2


def test_qwen3_with_a_dense_layer_and_weights_that_are_not_normalized(tmp_path):
    settings = {"mlp_only_layers": [0], "norm_topk_prob": False}
    folder = write_model(tmp_path, "qwen3_moe", tokenizer=False, **settings)
    assert max(errors(folder, oracle_logits(folder, IDS))) < 1e-2


def test_a_budget_of_bits_leaves_routers_in_floats_and_counts_them(tiny):
    folder, expected = tiny("qwen3_5_moe_text")
    graph = graph_of(folder, bits=9)
    floats = [p.name for p, _ in graph.block_projections() if isinstance(p.matrix, DenseMatrix)]
    assert {name.split(".")[-2] for name in floats} == {"gate", "shared_expert_gate"}
    assert describe(graph_of(folder, bits=3.4))[0] <= 3.4
    assert np.median(errors(folder, expected, bits=9)) < 0.1  # a few tokens change their experts


def test_the_experts_of_a_layer_fuse_into_three_ops(tiny):
    layer = fuse(graph_of(tiny("granitemoe")[0], bits=8)).layers[0]
    assert [type(op).__name__ for op in layer.ops[-4:]] == [
        "Route",
        "FusedExperts",
        "FusedExperts",
        "FusedCombine",
    ]


def test_inspect_lists_experts(tiny):
    folder = str(tiny("mixtral")[0])
    assert "mlp.experts.down_proj" in CliRunner().invoke(main, ["inspect", folder]).output
