"""Architectures and stored formats on Vulkan.

Lavapipe takes about a second to compile a kernel, so each case brings something that the others
lack. The NumPy backend runs them all, in tests/checkpoints.
"""

from functools import cache

import pytest

from gguf_files import convert
from matrices import mean_kl, relative_error
from running import IDS, NUMPY, graph_of, logits_in_steps
from tiny_formats import write_case
from tiny_models import oracle_logits, write_llama

STEPS = [44, 1]  # prefill and decode, both past the window of 24
PROMPT = IDS[: sum(STEPS)]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(lambda name: write_case(tmp_path_factory.mktemp(name), name))


def worst_error(backend, model, wanted):
    got = logits_in_steps(backend, graph_of(model, act_bits=16), PROMPT, STEPS)
    return max(map(relative_error, got, wanted))


def test_gptq_with_a_window_matches_transformers(open_vulkan, case):
    stored, twin = case("gptq3-act-order")
    assert worst_error(open_vulkan("dot"), stored, oracle_logits(twin, PROMPT)) < 5e-3


@pytest.mark.parametrize("tier", ["portable", "matrix"])
def test_the_other_tiers_keep_to_the_window(open_vulkan, case, tier):
    folder, _ = case("mistral")
    got = logits_in_steps(open_vulkan(tier), graph_of(folder), PROMPT, [len(PROMPT)])
    assert max(map(relative_error, got, oracle_logits(folder, PROMPT))) < 1e-2


def test_gguf_types_match_transformers(open_vulkan, tmp_path):
    """Each operation has another type, which takes no more kernels than one type for all."""
    kinds = {"attn_q": "Q4_0", "attn_k": "Q4_0", "attn_v": "Q5_0"}  # fused, with mixed modes
    kinds |= {"attn_output": "Q1_0", "ffn_gate": "I2_S", "ffn_up": "I2_S", "ffn_down": "Q2_K"}
    write_llama(tmp_path, tokenizer=False, intermediate_size=256)
    converted = convert(tmp_path, kinds, vocabulary_kind="Q4_0")
    path = converted.write(tmp_path / "model.gguf")
    assert worst_error(open_vulkan("dot"), path, converted.logits(PROMPT)) < 5e-3


@pytest.mark.parametrize("name", ["gpt2", "unpacked-binary", "bitnet-packed", "gptq3-act-order"])
def test_8_bit_activations_agree_with_numpy(open_vulkan, case, name):
    """LayerNorm; Qwen3's head norms; a scale for each token; a window, zero points and an order."""
    graph = graph_of(case(name)[0], mode="binary" if name == "gpt2" else None)
    got, wanted = (logits_in_steps(b, graph, PROMPT, STEPS) for b in (open_vulkan("dot"), NUMPY))
    assert mean_kl(wanted, got) < 2e-3
    assert mean_kl(wanted[-1:], got[-1:]) < 5e-3  # the decode step alone
