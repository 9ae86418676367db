"""`vkq quantize` on mixtures of experts."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import quantizing
import running
from gguf_files import convert
from matrices import relative_error
from quantizing import IDS, matrices_of, median_error
from tiny_models import write_kind
from vkq.quantize.basis import float_weights

EXPERTS = "model.layers.0.mlp.experts.{}_proj.weight"


def quantize(*arguments):
    with quantizing.quick_on_numpy():
        return quantizing.quantize(*arguments)


def test_an_expert_with_no_tokens_gets_fewer_bits_but_stays_sound(tmp_path):
    source = write_kind(tmp_path / "float", "gpt_oss")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.router.bias"][0] = -1e4
    save_file(tensors, source / "model.safetensors")
    assert 3.9 < quantize(source, tmp_path / "out", "--bits", 4)["bits_per_weight"] <= 4
    for name in map(EXPERTS.format, ("gate", "up", "down")):
        before, after = (matrices_of(model)[name] for model in (source, tmp_path / "out"))
        pairs = zip(*(np.split(float_weights(*each), 6) for each in (after, before)), strict=True)
        unused = relative_error(*next(pairs))
        sizes = np.diff(after[0].matrix.first_planes).reshape(6, -1).sum(1)
        assert unused < 0.65 and sizes[0] < sizes[1:].mean()


def test_calibrated_experts_beat_round_to_nearest(tmp_path):
    source = write_kind(tmp_path / "float", "mixtral")
    quantize(source, tmp_path / "out", "--mode", "bipolar4")
    assert median_error(source, tmp_path / "out") < median_error(source, source, mode="bipolar4")


def test_a_gguf_mixture_is_saved(tmp_path):
    source = convert(write_kind(tmp_path / "float", "gpt_oss"), "Q8_0").write(tmp_path / "a.gguf")
    assert quantize(source, tmp_path / "out", "--bits", 7)["bits_per_weight"] <= 7
    assert median_error(source, tmp_path / "out") < 0.1


@pytest.mark.parametrize("device", ["vulkan", "cuda"])
@pytest.mark.parametrize("options", [("--bits", 3.5), ("--format", "sq")], ids=["modes", "sq"])
def test_devices_run_calibrated_experts(request, tmp_path, device, options):
    source = write_kind(tmp_path / "float", "mixtral", num_hidden_layers=1)
    quantize(source, tmp_path / "out", *options)
    get, graph = request.getfixturevalue, running.graph_of(tmp_path / "out")
    backend = get("open_vulkan")("dot") if device == "vulkan" else get("cuda")
    found, expected = (
        running.logits_in_steps(each, graph, IDS[:34], [33, 1]) for each in (backend, running.NUMPY)
    )
    errors = list(map(relative_error, found, expected))
    assert np.median(errors) < 0.02 and errors[-1] < 0.05
