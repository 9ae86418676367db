"""`vkq quantize` on a PyTorch device, and `--effort high`."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from environment import ON_GPU
from quantizing import (
    command,
    files_of,
    median_error,
    quantize,
    quick_on_numpy,
    refusal,
)
from strict_torch import as_on_a_gpu
from tiny_models import write_kind
from vkq.quantize import gptq
from vkq.quantize.calibrate import device, duration, fitting, learning, planning, row_feedback, text
from vkq.quantize.calibrate.torch_device import TorchDevice
from vkq.quantize.gptq import Factor

VARIABLE, TORCH = "VKQ_CALIBRATION_DEVICE", "cuda" if ON_GPU else "cpu"


@pytest.fixture(autouse=True)
def _quick():
    with quick_on_numpy():
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 48, "intermediate_size": 75, "head_dim": 16}  # which fill no block
    return write_kind(tmp_path_factory.mktemp("llama"), "llama", **sizes)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", ("--bits", 4, "--act-bits", 4, "--act-sparsity", 0.5)),
        ("qwen3_5_moe_text", ("--bits", 4)),
        ("gpt_oss", ("--format", "sq")),
        ("E2B", ("--mode", "bipolar4")),
    ],
)
def test_pytorch_does_as_well_as_numpy(tmp_path, out, monkeypatch, kind, options):
    source = write_kind(tmp_path / "float", kind)
    expected, error = quantize(source, out, *options), median_error(source, out)
    monkeypatch.setenv(VARIABLE, TORCH)
    with as_on_a_gpu():
        found = quantize(source, out, *options)
    assert found["bits_per_weight"] == pytest.approx(expected["bits_per_weight"], abs=0.02)
    assert median_error(source, out) < 1.2 * error  # another seed moves it as much


def test_learned_codes_or_else_scales_make_up_for_a_poor_start(llama, out, monkeypatch):
    def no_feedback(hessian, tokens, width):
        return Factor(np.arange(len(hessian)), torch.eye(len(hessian), device=hessian.device))

    monkeypatch.setenv(VARIABLE, TORCH)
    monkeypatch.setattr(text, "TOKENS", {"normal": 4608, "high": 4608})
    monkeypatch.setattr(Factor, "of", no_feedback)
    monkeypatch.setattr(fitting, "_agreed", lambda first, second: 0 * first)
    monkeypatch.setattr(planning, "sortable", lambda graph, wanted: [])  # so the modes are the same
    options = "--bits", 4.6, "--effort"
    results = [quantize(llama, out, *options, effort) for effort in ("normal", "high")]
    monkeypatch.setattr(learning, "_CODE_RATE", 3)  # which ruins the codes
    results.append(quantize(llama, out, *options, "high"))
    fitted, learned, scaled = (result["kl_divergence"] for result in results)
    assert 1.1 * learned < scaled < fitted
    assert len({result["bits_per_weight"] for result in results}) == 1


def test_the_last_matmul_of_a_layer_is_rounded_by_the_layers_fisher(llama, out, monkeypatch):
    given, cosines, round_in_turns = [], [], gptq._round_in_turns

    def spy(*arguments):
        given.append(arguments[-1].cpu().numpy())
        return round_in_turns(*arguments)

    def no_learning(device, layer, fitted, inputs, targets, fisher):
        norms = np.linalg.norm(given[-1]) * np.linalg.norm(fisher)
        cosines.append((given[-1] * fisher).sum() / norms)
        return fitted

    monkeypatch.setenv(VARIABLE, TORCH)
    monkeypatch.setattr(gptq, "_round_in_turns", spy)
    monkeypatch.setattr(learning, "learn_layer", no_learning)
    quantize(llama, out, "--bits", 5.5, "--effort", "high")
    assert len(given) == 2 * 7 and min(cosines) > 0.93


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "E2B"])
def test_learning_that_does_harm_is_dropped(tmp_path, out, monkeypatch, kind):
    source = write_kind(tmp_path / "float", kind)
    monkeypatch.setenv(VARIABLE, TORCH)
    monkeypatch.setattr(text, "TOKENS", {"normal": 256, "high": 256})
    monkeypatch.setattr(learning, "_CODE_RATE", 3)
    monkeypatch.setattr(learning, "_SCALE_RATE", 3)
    monkeypatch.setattr(row_feedback, "_TOKENS_PER_ROW", 0.5)  # so that this short text has some
    quantize(source, tmp_path / "fitted", "--bits", 4)
    with as_on_a_gpu():
        quantize(source, out, "--bits", 4, "--effort", "high")
    assert median_error(source, out) == pytest.approx(
        median_error(source, tmp_path / "fitted"), 0.1
    )


def test_an_interrupted_high_effort_resumes_to_the_same_bytes(llama, tmp_path, out, monkeypatch):
    monkeypatch.setenv(VARIABLE, TORCH)
    options, calls, learn_layer = ("--bits", 4.6, "--effort", "high"), [], learning.learn_layer
    quantize(llama, tmp_path / "whole", *options)

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return learn_layer(*arguments)

    monkeypatch.setattr(learning, "learn_layer", interrupted_once)
    command("quantize", llama, "-o", out, *options, status=130)
    quantize(llama, out, *options)
    assert len(calls) == 3 and files_of(out) == files_of(tmp_path / "whole")


def test_the_cpu_takes_over_from_a_full_gpu(llama, tmp_path, out, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    quantize(llama, tmp_path / "numpy", "--bits", 5)
    monkeypatch.setenv(VARIABLE, TORCH)
    monkeypatch.setattr(TorchDevice, "put", full)
    assert "does not fit PyTorch" in command("quantize", llama, "-o", out, "--bits", 5).stderr
    assert files_of(out) == files_of(tmp_path / "numpy")


@pytest.mark.parametrize("version", [(), (2, 4)])
def test_without_a_recent_pytorch_numpy_works_and_names_its_time(llama, out, monkeypatch, version):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setattr(device, "_torch_version", lambda: version)
    assert "vkq[quantize]" in refusal(llama, out, "--bits", 5, "--effort", "high")
    assert "takes about" not in command("quantize", llama, "-o", out, "--bits", 5).stderr
    monkeypatch.setattr(duration, "_ONE_CORE_SECONDS", 0.09)  # for 40,032 weights
    assert "about 60 minutes" in command("quantize", llama, "-o", out, "--bits", 5).stderr


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", "numpy"])
def test_a_device_that_cannot_learn_is_refused(llama, out, monkeypatch, name):
    monkeypatch.setenv(VARIABLE, name)
    assert VARIABLE in refusal(llama, out, "--bits", 5, "--effort", "high")
    assert not any(out.parent.iterdir())


def test_running_a_model_does_not_import_pytorch(llama):
    program = "import sys, vkq; vkq.load(sys.argv[1], backend='numpy', bits=8).logits([1]);"
    program += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, llama]).returncode == 0
