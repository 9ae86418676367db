"""The reference ops as calibration runs them, forward and backward."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tiny_models import ARCHITECTURES, VOCABULARY, oracle_logits, write_model
from vkq.graph import functions, gradients, reference
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.basis import float_weights
from vkq.quantize.calibrate.blocks import chunk_context, embed
from vkq.quantize.calibrate.statistics import head_gradient


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_blocks_and_their_gradients_match_transformers(tmp_path, monkeypatch, model_type):
    for module in (functions, gradients):
        monkeypatch.setattr(module, "QUERIES_AT_ONCE", 32)
    folder = write_model(tmp_path, model_type, tokenizer=False)
    graph = build_graph(open_checkpoint(folder))
    ids = np.random.default_rng(0).integers(VOCABULARY, size=70)
    x, traces, context = embed(graph, ids[None])[0], [], chunk_context(len(ids))
    for layer in graph.layers:
        traces.append((layer, reference.trace(layer, context, x)))
        x = traces[-1][1][layer.output]
    logits = reference.run(graph.head, context, x)
    assert np.allclose(logits, oracle_logits(folder, ids), atol=2e-3)

    class Middle:
        def random(self):
            return 0.5

    gradient = head_gradient(graph.head, x, Middle())
    floats = {p: float_weights(p, inputs) for p, inputs in graph.block_projections()}
    for layer, live in reversed(traces):
        found = reference.backpropagate(layer, live, gradient, lambda g, p: g @ floats[p])
        gradient = found[layer.input]

    oracle = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    first_layer = (oracle.model.layers if hasattr(oracle, "model") else oracle.transformer.h)[0]
    inputs = []
    first_layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    medians = (torch.tensor(logits).double().softmax(1).cumsum(1) < 0.5).sum(1)
    scores = oracle(torch.tensor(ids[None])).logits[0]
    loss = torch.nn.functional.cross_entropy(scores, medians, reduction="sum")
    expected = torch.autograd.grad(loss, inputs)[0][0].numpy()
    assert np.linalg.norm(gradient - expected) < 5e-3 * np.linalg.norm(expected)
