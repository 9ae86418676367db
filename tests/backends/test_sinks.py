"""Attention sinks against transformers, and in attention that is split along the context."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from every_format import projection
from matrices import relative_error
from running import NUMPY
from vkq.backends.base import CacheShape, Step
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.graph import reference
from vkq.graph.builder import Builder
from vkq.quantize.calibrate.device import Device

SINKS = np.float32([7, -200, 2, 9])


def graph_with(size):
    g = Builder()
    x = g.embed(projection(np.random.default_rng(0), 8, 4 * size, "float16"), 4 * size)
    for _ in g.layers(1):
        x = (x * size**0.5).attend(
            x.columns(size, 2 * size), x.columns(0, 2 * size), size, sinks=SINKS
        )
    return g.graph(x * -1.0, 2048)


def test_the_reference_and_its_gradients_match_transformers():
    (layer,), rng = graph_with(8).layers, np.random.default_rng(0)
    x, of_out = rng.normal(size=(2, 10, 32)).astype(np.float32)
    live = reference.trace(layer, Device().context(10), {layer.input: x})
    gradient = reference.backpropagate(layer, live, {layer.output: of_out}, None)[layer.input]

    source = torch.tensor(x, requires_grad=True)
    heads = source.reshape(1, 10, 4, 8).transpose(1, 2)
    module = SimpleNamespace(sinks=torch.tensor(SINKS), num_key_value_groups=2, training=False)
    mask = torch.full((1, 1, 10, 10), -torch.inf).triu(1)
    out, _ = eager_attention_forward(module, heads, heads[:, 1:3], heads[:, :2], mask, scaling=1)
    out.reshape(10, 32).backward(torch.tensor(of_out))
    assert np.allclose(live[layer.output], out.detach().reshape(10, 32), atol=1e-5)
    assert np.allclose(gradient, source.grad, atol=1e-4)


@pytest.mark.parametrize(("device", "size"), [("vulkan", 16), ("cuda", 16), ("cuda", 264)])
def test_split_attention_counts_a_sink_once(request, monkeypatch, device, size):
    get = request.getfixturevalue
    backend = get("cuda") if device == "cuda" else get("open_vulkan")("dot")
    if device == "cuda":
        monkeypatch.setattr(backend.gpu, "processors", 12)
    else:
        backend = VulkanBackend(backend.physical, replace(backend.capabilities, units=12))
        request.addfinalizer(backend.close)
    row, table, results = np.zeros(1, np.int32), np.arange(18, dtype=np.int32)[None], []
    for one in backend, NUMPY:  # the earlier keys and values are zeros
        with closing(one.load(graph_with(size), CacheShape(1, 18 * 64, 18))) as runner:
            runner.forward(Step(row, row, row + 1100, table))
            results.append(runner.logits([0]).reshape(4, size))
            if one is backend:
                kernels = [task.kernel for wave in runner.waves("body", 1, 1101) for task in wave]
                assert any(name.endswith("combine") for name in kernels)
    assert max(map(relative_error, *results)) < 5e-3
