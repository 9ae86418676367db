"""Qwen3.5 and LFM2, whose layers keep recurrent state, and Bonsai 2's rotation."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner

import vkq
from gguf_blocks import Stored, encode
from gguf_files import convert, tiled_heads
from matrices import relative_error
from running import IDS, NUMPY, graph_of, logits_in_steps
from tiny_models import oracle_logits, write_model, write_multimodal
from vkq.backends.base import CacheShape, Sampling
from vkq.cli import main
from vkq.dispatch.footprint import footprint
from vkq.dispatch.placement import FreeMemory, place
from vkq.engine import Engine
from vkq.errors import DeviceMemoryError, ModelError
from vkq.quantize.calibrate import text

QWEN = "qwen3_5_text"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def write(model_type):
        return write_model(tmp_path_factory.mktemp(model_type), model_type, tokenizer=False)

    return write


@pytest.fixture
def backend(request):
    if request.param == "numpy":
        return NUMPY
    get = request.getfixturevalue
    return get("cuda") if request.param == "cuda" else get("open_vulkan")("dot")


def worst(got, expected):
    return max(map(relative_error, got, expected))


def logits_of(model, count=40, **options):
    with vkq.load(model, backend="numpy", act_bits=16, **options) as loaded:
        return loaded.logits(IDS[:count])


@pytest.mark.parametrize("model_type", [QWEN, "lfm2"])
@pytest.mark.parametrize("backend", ["numpy", "vulkan"], indirect=True)
def test_any_chunks_give_transformers_logits(backend, tiny, model_type):
    graph, expected = graph_of(tiny(model_type)), oracle_logits(tiny(model_type), IDS[:200])
    for sizes in [200], [37, 1, 63, 33, 1, 1, 64], [1] * 200:
        assert worst(logits_in_steps(backend, graph, IDS[:200], sizes), expected) < 1e-2


@pytest.mark.parametrize("backend", ["numpy", "vulkan"], indirect=True)
def test_joins_cancellations_edits_and_stolen_slots_change_no_logits(backend, tiny):
    rng, graph, requests = np.random.default_rng(0), graph_of(tiny(QWEN)), []
    with closing(Engine(backend, graph, 200, sequences=2)) as engine:
        for turn in range(14):
            prompt = requests[rng.integers(max(turn - 3, 0), turn)].tokens if turn else IDS[:90]
            prompt = prompt[: rng.choice([70, len(prompt) - 3, len(prompt)])][:170]
            prompt += IDS[300 + turn : 303 + turn]
            # Scores take a step at a time. Without them, the runner works ahead.
            requests.append(engine.request(prompt, Sampling(), 8, logprobs=[None, 0][turn % 2]))
            requests[-1].pause_at = len(prompt) + rng.choice([2, 99, 99])
            requests[-1].prompt_length = len(prompt)
            engine.scheduler.add(requests[-1])
            for _ in range(rng.choice([2, 5, 14])):
                engine.step()
            if turn % 5 == 4:
                requests[rng.integers(turn)].cancel()
        for request in requests:
            request.pause_at = 999
        while engine.step():
            pass
    assert {0, 64} < {request.cached for request in requests}
    for request in requests:
        logits = logits_in_steps(NUMPY, graph, request.tokens, [len(request.tokens)])
        logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        for at in range(request.prompt_length, len(request.tokens)):
            assert logprobs[at - 1, request.tokens[at]] > logprobs[at - 1].max() - 0.03
        for at, score in request.scores.items():
            assert score.logprob == pytest.approx(logprobs[at - 1, request.tokens[at]], abs=0.03)


def test_the_memory_estimate_counts_every_slot(tiny):
    graph, shape = graph_of(tiny(QWEN)), CacheShape.for_engine(2, 64)
    added = footprint(graph, shape).cache - footprint(graph, CacheShape(2, 64, 2)).cache
    assert added == 5 * 4 * (4 * 32 * 32 + 4 * 256)


def test_a_refusal_tells_recurrent_state_from_the_kv_cache(tiny):
    shape = CacheShape.for_engine(64, 64)
    with pytest.raises(DeviceMemoryError, match=r"KV cache 1\.0 MiB, recurrent state 3\.8 MiB"):
        place(graph_of(tiny(QWEN)), shape, FreeMemory(0), "card")


def test_inspect_takes_a_model_with_no_attention(tmp_path):
    write_model(tmp_path, "lfm2", tokenizer=False, layer_types=["conv"] * 2)
    assert "0 heads (0 KV)" in CliRunner().invoke(main, ["inspect", str(tmp_path)]).output


def merged(converted):
    """The changes that make the tensors of a converter that merges two pairs of them."""
    changes, pairs = (
        {},
        {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"},
    )
    for whole, parts in pairs.items():
        names = [f"blk.0.{part}.weight" for part in parts.split()]
        (kind, _), data, weights = zip(*(converted.tensors[name] for name in names), strict=True)
        changes[f"blk.0.{whole}.weight"] = Stored(kind, np.concatenate(data), np.vstack(weights))
        changes |= dict.fromkeys(names)
    return changes


@pytest.mark.parametrize("backend", ["vulkan"], indirect=True)
def test_merged_low_bit_tensors_and_a_block_that_predicts_further(backend, tiny, tmp_path):
    converted = convert(tiny(QWEN), "Q4_0")
    drafter = {n.replace(".1.", ".2."): t for n, t in converted.tensors.items() if ".1." in n}
    drafter["blk.2.nextn.enorm.weight"] = encode(np.ones(128), "F32")
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    keys |= {"qwen35.attention.recurrent_layers": [True, False, False]}
    keys |= {"qwen35.full_attention_interval": None}
    file = converted.write(tmp_path / "model.gguf", keys, merged(converted) | drafter)
    expected, graph = converted.logits(IDS[:40]), graph_of(file, act_bits=16)
    assert worst(logits_of(file), expected) < 1e-2
    assert worst(logits_in_steps(backend, graph, IDS[:40], [40]), expected) < 1e-2


@pytest.mark.parametrize("published_names", [True, False])
def test_the_vision_tower_is_left_out(tiny, tmp_path, published_names):
    write_multimodal(tmp_path, tiny(QWEN), "qwen3_5", published_names=published_names)
    assert worst(logits_of(tmp_path), oracle_logits(tiny(QWEN), IDS[:40])) < 1e-2


def rotated(converted, tied, block=64):
    """Bonsai 2's keys, and tensors that undo its rotation."""
    rng, index = np.random.default_rng(0), np.arange(block)
    ones = np.vectorize(lambda bits: int(bits).bit_count())(index[:, None] & index)
    transform, signs = (-1.0) ** ones / block**0.5, {n: rng.choice([-1, 1], n) for n in (128, 192)}
    tensors = {}
    for name, stored in converted.tensors.items():
        weights = stored.weights
        if weights.ndim == 2 and not any(part in name for part in ("conv1d", "alpha", "beta")):
            if "ssm_out" in name:
                weights = weights[:, np.argsort(tiled_heads(converted.oracle.config, 32))]
            blocks = (weights * signs[weights.shape[1]]).reshape(-1, block) @ transform
            tensors[name] = encode(blocks.reshape(weights.shape), "F32")
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": list(signs),
        "sign_values": np.concatenate(list(signs.values())).tolist(),
        "weight_names": [name for name in tensors if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}, tensors


@pytest.mark.parametrize("tied", [False, True])
def test_a_rotated_twin_gives_the_same_logits_and_can_be_saved(tmp_path, monkeypatch, tied):
    converted = convert(write_model(tmp_path, QWEN, tokenizer=False, tie_word_embeddings=tied))
    if not tied:
        converted.tensors = {n: t for n, t in (converted.tensors | merged(converted)).items() if t}
    file = converted.write(tmp_path / "model.gguf", *rotated(converted, tied))
    expected = converted.logits(IDS[:40])
    assert worst(logits_of(file), expected) < 1e-2
    for name, value in {"TOKENS": {"normal": 256}, "_ENOUGH_TOKENS": 256, "_CHUNK": 32}.items():
        monkeypatch.setattr(text, name, value)
    arguments = ["quantize", file, "-o", tmp_path / "saved", "--bits", 9, "--backend", "numpy"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert worst(logits_of(tmp_path / "saved"), expected) < 0.2


def test_a_rotation_that_cannot_be_honoured_is_refused(tiny, tmp_path):
    converted = convert(tiny(QWEN))
    keys, tensors = rotated(converted, tied=False)
    for key, value, message in [
        ("version", 3, "of version 1"),
        ("tied_output", True, "of version 1"),
        ("block_size", 48, "a power of two"),
        ("block_size", 128, "no signs for an input of 192"),
        ("axis", "output", "must be input-last-dimension"),
        ("sign_values", [1, 2], "1 or -1 for each column"),
        ("weight_names", ["blk.9.attn_q.weight"], "which is missing"),
        ("weight_names", ["blk.0.ssm_conv1d.weight"], "does not multiply by"),
        ("shuffle", 1, "shuffle in .* not supported"),
    ]:
        changed = keys | {f"prism.hadamard.{key}": value}
        with pytest.raises(ModelError, match=message):
            graph_of(converted.write(tmp_path / "model.gguf", changed, tensors))
