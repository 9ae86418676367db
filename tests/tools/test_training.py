"""bench/training.py on the CPU: its GPT-2 is transformers', and its gradients are autograd's."""

import importlib

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from environment import ROOT


@pytest.fixture
def training(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("training")


@pytest.mark.parametrize(("first_mlp", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_loss_and_gradients_are_those_of_transformers(training, tmp_path, first_mlp, tolerance):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=101, n_positions=16, n_embd=32, n_layer=2, n_head=4)
    oracle = GPT2LMHeadModel(config).eval()
    oracle.save_pretrained(tmp_path)
    shape, weights = training.published(str(tmp_path), "cpu")
    tokens = training.read_tokens(None, None, 101, 34).view(2, 17)
    wanted = torch.nn.functional.cross_entropy(oracle(tokens[:, :-1]).logits.mT, tokens[:, 1:])
    (wanted * training.LOSS_SCALE).backward()
    asked = []

    def matmul(a, b, precision):
        assert all(side.is_contiguous() or side.T.is_contiguous() for side in (a, b))
        assert a.dtype == b.dtype == (torch.float16 if precision == "fp16" else torch.float32)
        asked.append(precision)
        return a.float() @ b.float()

    weights = {name: weight.requires_grad_() for name, weight in weights.items()}
    multiply = training.multiplier(matmul, ("tf32", first_mlp))
    loss = training.gpt2.loss(shape, weights, tokens, multiply)
    (loss * training.LOSS_SCALE).backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=tolerance)
    assert (asked.count(first_mlp), asked.count("tf32")) == (3 * 2, 3 * 7)
    for name, parameter in oracle.transformer.named_parameters():
        assert (weights[name].grad - parameter.grad).norm() <= tolerance * parameter.grad.norm()
