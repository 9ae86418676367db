"""The reference ops as calibration runs them, forward and backward."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from strict_torch import as_on_a_gpu
from tiny_models import EVERY_KIND, VOCABULARY, oracle_logits, write_kind
from vkq.graph import functions, gradients, reference
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.calibrate.blocks import advanced, embed
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.first_tokens import FirstTokens
from vkq.quantize.calibrate.statistics import backward, head_gradients
from vkq.quantize.calibrate.torch_device import TorchDevice


class Middle:
    def random(self):
        return 0.5


def logits_and_gradient(device, graph, ids):
    streams = [embed(graph, ids[None])]
    for layer, carried in zip(graph.layers, graph.carried[1:], strict=True):
        streams.append(advanced(device, layer, streams[-1], carried))
    logits = reference.run(graph.head, Device().context(len(ids)), streams[-1][0][graph.hidden])
    found = head_gradients(device, graph.head, streams.pop(), Middle())
    for layer in reversed(graph.layers):
        list(backward(device, layer, streams.pop(), found))
    return logits, found[0][graph.carried[0][-1]]


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_blocks_and_their_gradients_match_transformers(tmp_path, monkeypatch, kind):
    for module in (functions, gradients):
        monkeypatch.setattr(module, "QUERIES_AT_ONCE", 32)
    folder = write_kind(tmp_path, kind)
    graph = build_graph(open_checkpoint(folder))
    ids = np.random.default_rng(0).integers(VOCABULARY, size=70)
    results = [logits_and_gradient(Device(), graph, ids)]
    with as_on_a_gpu():
        results.append(logits_and_gradient(TorchDevice("cpu"), graph, ids))
    logits = oracle_logits(folder, ids)

    oracle = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    first_layer = (oracle.model.layers if hasattr(oracle, "model") else oracle.transformer.h)[0]
    inputs = []

    def keep_a_copy(_, arguments):  # Gemma 4 reads the original elsewhere too
        inputs.append(arguments[0].clone())
        return inputs[0], *arguments[1:]

    first_layer.register_forward_pre_hook(keep_a_copy)
    medians = (torch.tensor(logits).double().softmax(1).cumsum(1) < 0.5).sum(1)
    scores = oracle(torch.tensor(ids[None])).logits[0]
    loss = torch.nn.functional.cross_entropy(scores, medians, reduction="sum")
    expected = torch.autograd.grad(loss, inputs)[0][0].numpy()
    for own_logits, gradient in results:
        assert np.allclose(own_logits, logits, atol=2e-3)
        assert np.linalg.norm(gradient - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_5_text", "gpt_oss", "E2B"])
def test_first_tokens_each_begin_a_text(tmp_path, kind):
    folder, ids = write_kind(tmp_path, kind), np.array([[5, 80, 211]])
    graph = build_graph(open_checkpoint(folder))
    stream = embed(graph, ids, [FirstTokens])
    for layer, carried in zip(graph.layers, graph.carried[1:], strict=True):
        stream = advanced(Device(), layer, stream, carried)
    logits = reference.run(graph.head, Device().context(3), stream[0][graph.hidden])
    assert np.allclose(logits, [oracle_logits(folder, one)[0] for one in ids.T], atol=2e-3)
