"""Whole forward passes on every tier, against transformers and the NumPy backend."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from matrices import mean_kl, relative_error
from running import IDS, NUMPY, logits_in_steps
from tiny_models import oracle_logits, write_llama, write_model
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.backends.vulkan import VulkanBackend, find_device
from vkq.engine.engine import Engine
from vkq.errors import DeviceError
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import quantize_graph
from vkq.weights.packed import PackedMatrix


def graph_of(folder, **quantizing):
    checkpoint = open_checkpoint(folder)
    graph = build_graph(checkpoint)
    if quantizing:
        graph = quantize_graph(graph, fingerprint=checkpoint.fingerprint, **quantizing)
    return graph


def with_float_activations(graph):
    return graph.map_projections(lambda p: replace(p, transform=replace(p.transform, act_bits=16)))


def logits_of(backend, graph, ids, order="overlap", kv_bits=16):
    with closing(Engine(backend, graph, len(ids), order, kv_bits=kv_bits)) as engine:
        return engine.logits(ids)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def quantized(folder):
    return graph_of(folder, bits=4.5)


def test_float_model_matches_transformers_in_steps_of_any_size(vulkan, folder):
    """Covers several prefill chunks, and decode on both sides of the split of attention."""
    sizes = [1, 1, 3, 60, 440, 1, 512, 20, 1, 3]
    ids = IDS[: sum(sizes)]
    got, wanted = logits_in_steps(vulkan, graph_of(folder), ids, sizes), oracle_logits(folder, ids)
    assert max(map(relative_error, got, wanted)) < 1e-2


@pytest.mark.parametrize(
    "config",
    [
        {
            "hidden_size": 90,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 24,
            "intermediate_size": 101,
            "attention_bias": True,
            "mlp_bias": True,
        },
        {
            "head_dim": 128,
            "num_attention_heads": 2,
            "intermediate_size": 256,  # so that two matmuls share their kernels
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
            "dtype": "bfloat16",
        },
    ],
    ids=["too odd to fuse", "wide heads and tied"],
)
def test_other_shapes_match_transformers(open_vulkan, tmp_path, config):
    folder = write_llama(tmp_path, **config)
    backend, ids = open_vulkan("matrix"), IDS[:202]
    wanted = oracle_logits(folder, ids)
    got = logits_in_steps(backend, graph_of(folder), ids, [192, 1])
    assert relative_error(got, wanted[:193]) < 5e-3
    got = logits_in_steps(backend, graph_of(folder, mode="bipolar8"), ids, [192, 9, 1])
    assert relative_error(got, wanted) < 0.1


def test_quantized_model_agrees_with_numpy(vulkan, quantized):
    ids, sizes = IDS[:150], [130, 16, 1, 1, 2]
    vulkan.kernels.asked_for.clear()
    assert isinstance(quantized.vocabulary_projections()[-1].matrix, PackedMatrix)
    got = logits_in_steps(vulkan, quantized, ids, sizes)
    wanted = logits_of(NUMPY, quantized, ids)
    assert mean_kl(wanted, got) < 2e-3
    assert mean_kl(wanted[146:], got[146:]) < 2e-3
    if "matrix" in vulkan.capabilities.tiers:
        assert {"prefill_matrix", "decode_matrix"} <= {one.name for one in vulkan.kernels.asked_for}


def test_float_activations_agree_with_numpy(open_vulkan, folder):
    graph = with_float_activations(graph_of(folder, mode="ternary", head_bits=4))
    got = logits_in_steps(open_vulkan("dot"), graph, IDS[:40], [39, 1])
    assert relative_error(got, logits_of(NUMPY, graph, IDS[:40])) < 2e-3


def test_weights_split_over_bindings_give_the_same_logits(tmp_path, open_vulkan):
    graph = graph_of(write_llama(tmp_path, vocab_size=1000, tie_word_embeddings=True))
    physical = find_device()
    small = replace(physical.capabilities.up_to("dot"), binding_bytes=40 << 10)
    ids = [*range(0, 1000, 128), *range(127, 1000, 128), 999]  # both ends of each piece
    with closing(VulkanBackend(physical, small)) as backend:
        got = logits_of(backend, graph, ids)
    assert relative_error(got, logits_of(NUMPY, graph, ids)) < 2e-3


@pytest.mark.parametrize(
    ("tier", "bits", "tolerance"), [("portable", 16, 5e-3), ("matrix", 8, 5e-2)]
)
def test_a_cache_split_over_bindings_gives_the_same_logits(folder, tier, bits, tolerance):
    graph, physical = graph_of(folder), find_device()
    one_head = 1088 * 4 * graph.caches[0].head_size
    small = replace(physical.capabilities.up_to(tier), binding_bytes=one_head)
    sizes = [32] * 33 + [1, 1]  # far enough for attention to be split along the context too
    ids = IDS[: sum(sizes)]
    with closing(VulkanBackend(physical, small)) as backend:
        got = logits_in_steps(backend, graph, ids, sizes, bits)
        with pytest.raises(DeviceError, match="context of at most 108[78]"):
            Engine(backend, graph, 1089, kv_bits=bits)
    assert max(map(relative_error, got, logits_of(NUMPY, graph, ids, kv_bits=bits))) < tolerance


def test_an_8_bit_cache_is_close_to_transformers(folder):
    graph, wanted = graph_of(folder), oracle_logits(folder, IDS[:100])
    wide, narrow = (
        relative_error(logits_of(NUMPY, graph, IDS[:100], kv_bits=bits), wanted) for bits in (16, 8)
    )
    assert 2 * wide < narrow < 3e-2


def test_serial_and_overlapped_dispatch_are_bit_identical(open_vulkan, tmp_path):
    graph = graph_of(write_llama(tmp_path, head_dim=24, num_key_value_heads=1))  # unfused q, k, v
    backend = open_vulkan("dot")
    serial, overlapped = (
        logits_of(backend, graph, IDS[:20], order) for order in ("serial", "overlap")
    )
    np.testing.assert_array_equal(serial, overlapped)


@pytest.mark.parametrize("lengths", [(3, 2), (70, 5, 30)])
def test_rows_of_several_sequences_share_a_step(vulkan, folder, lengths):
    graph, rng = graph_of(folder), np.random.default_rng(1)
    sequences = rng.permutation(np.repeat(np.arange(len(lengths)), lengths)).astype(np.int32)
    positions = np.array([(sequences[:i] == s).sum() for i, s in enumerate(sequences)], np.int32)
    table = rng.permutation(6).astype(np.int32).reshape(3, 2)
    step = Step(np.array(IDS[: len(sequences)], np.int32), sequences, positions, table)
    last = [int(np.flatnonzero(sequences == s)[-1]) for s in range(len(lengths))]
    results = []
    for backend in vulkan, NUMPY:
        with closing(backend.load(graph, CacheShape(3, 128, 6))) as runner:
            runner.forward(step)
            logits = runner.logits(range(len(sequences)))
            results.append((logits, list(runner.generate(last, [Sampling()] * len(last), 4))))
    assert relative_error(results[0][0], results[1][0]) < 2e-3
    assert results[0][1] == results[1][1]


def test_a_decode_step_is_recorded_once_in_five_waves_a_layer(open_vulkan, quantized, monkeypatch):
    with closing(Engine(open_vulkan("dot"), quantized, 128)) as engine:
        recorded, record = [], engine.runner.device.space.record
        monkeypatch.setattr(
            engine.runner.device.space, "record", lambda w: recorded.append(w) or record(w)
        )
        tokens = list(engine.generate(IDS[:60], Sampling(), 10))  # crosses into a second page
        assert len(recorded) == 3  # prefill, the first token, decode
        assert len(recorded[-1]) == 1 + 5 * 2 + 3  # embedding, layers, head and sampling
        logits = engine.logits(IDS[:60] + tokens[:-1], first=59)
    assert (logits.max(1) - logits[range(10), tokens] < 0.1).all()


def test_smollm2_matches_transformers(open_vulkan):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = " ".join(f"Day {n} was {'warm' if n % 3 else 'cold'}, so we walked." for n in range(30))
    ids = open_checkpoint(name).tokenizer.encode(text)[:68]
    got = logits_in_steps(open_vulkan("dot"), graph_of(name), ids, [64] + [1] * 4)
    wanted = oracle_logits(name, ids)
    assert relative_error(got, wanted) < 1e-2
    assert relative_error(got[64:], wanted[64:]) < 1e-2


# Qwen2 has biases and a window. Gemma 2 has a soft cap, and a norm before the residual add.
@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [("llama", [1] * 6 + [64] + [1] * 130), ("qwen2", [1] * 200), ("gemma2", [1] * 200)],
    ids=["llama", "qwen2", "gemma2"],
)
def test_attention_joined_to_its_product_agrees_with_numpy(tmp_path, architecture, sizes):
    """In small workgroups, so that a long context takes several rounds."""
    graph = graph_of(write_model(tmp_path, architecture, head_dim=32), mode="bipolar8")
    physical, ids = find_device(), IDS[:200]
    caps = physical.capabilities.up_to("dot")
    if caps.subgroup > 16:
        graph = graph_of(write_model(tmp_path / "wide", architecture, head_dim=64), mode="bipolar8")
    with closing(VulkanBackend(physical, replace(caps, is_gpu=True, threads=128))) as backend:
        got = logits_in_steps(backend, graph, ids, sizes)
        assert "decode_attention" in {kernel.name for kernel in backend.kernels.asked_for}
    assert max(map(relative_error, got, logits_of(NUMPY, graph, ids))) < 4e-2
