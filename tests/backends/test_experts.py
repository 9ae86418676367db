"""Experts with low-bit weights on each matmul kernel, one choice at a time and grouped in tiles."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from matrices import relative_error
from op_cases import TOKENS, low_bit_experts
from running import NUMPY, logits_in_steps
from vkq.backends.vulkan import VulkanBackend, find_device
from vkq.graph.ops import ExpertMatmul
from vkq.weights.projection import joined

IDS = list(range(TOKENS))
FORMATS = {
    "small groups": {"mode": "bipolar4", "group": 32, "table": "center"},
    "mixed modes": {"mode": "mixed", "rotate": True, "bias": True},
}


def graph_of(name, inner=64):
    return low_bit_experts(inner, **FORMATS[name])


def worst_error(backend, graph, sizes=(46, 3, 1)):
    got = logits_in_steps(backend, graph, IDS, sizes)
    return max(map(relative_error, got, logits_in_steps(NUMPY, graph, IDS, [50])))


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("portable", "mixed modes"),
        ("matrix", "small groups"),
        ("cuda", "small groups"),
        ("cuda", "mixed modes"),
    ],
)
def test_experts_agree_with_the_reference(request, device, name):
    get = request.getfixturevalue
    assert (
        worst_error(get("cuda") if device == "cuda" else get("open_vulkan")(device), graph_of(name))
        < 2e-2
    )


def test_experts_split_over_bindings_and_on_half_units(validation_log):
    physical, graph = find_device(), graph_of("small groups", inner=512)
    small = replace(
        physical.capabilities.without("int8_matrix"), is_gpu=True, binding_bytes=440 << 10
    )
    with closing(VulkanBackend(physical, small)) as backend:
        assert worst_error(backend, graph, [32, 17, 1]) < 2e-2
        assert "prefill_half" in {kernel.name for kernel in backend.kernels.asked_for}


def test_matrices_of_one_format_join_with_no_copy():
    whole = graph_of("small groups").body.find(ExpertMatmul)[0].projection.matrix
    parts = [whole.row_slice(top, top + 64) for top in range(0, whole.shape[0], 64)]
    assert np.array_equal(joined(parts).row_slice(32, 200).to_float(), whole.to_float()[32:200])
    assert joined([parts[0], replace(parts[1], center=0.0)]) is None
