"""Gemma 4, in the forms that its published checkpoints take."""

import json
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import vkq
from gguf_files import convert
from matrices import relative_error
from running import IDS, NUMPY, graph_of, logits_in_steps
from tiny_models import GEMMA4_FORMS, oracle_logits, write_model
from vkq.backends.base import CacheShape, Sampling
from vkq.dispatch.footprint import footprint, host_bytes
from vkq.engine import Engine
from vkq.errors import ModelError
from vkq.quantize import describe
from vkq.quantize.options import QuantizeOptions
from vkq.tools.inspection import inspect_model
from vkq.tools.plots.mode_map import mode_maps


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def write(form):
        folder = tmp_path_factory.mktemp(form)
        write_model(folder, "gemma4_text", tokenizer=False, **GEMMA4_FORMS[form])
        return folder, oracle_logits(folder, IDS[:36])

    return write


@pytest.fixture
def backend(request):
    get = request.getfixturevalue
    return get("cuda") if request.param == "cuda" else get("open_vulkan")("dot")


def error_of(model, expected, backend=NUMPY, **precision):
    graph = graph_of(model, act_bits=16, **precision)
    got = logits_in_steps(backend, graph, IDS[:36], [35, 1])
    return max(map(relative_error, got, expected))


def copy_of(folder, to, config=lambda values: values, tensors=lambda values: values):
    values = json.loads((folder / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(config(values)))
    save_file(tensors(load_file(folder / "model.safetensors")), to / "model.safetensors")
    return to


@pytest.mark.parametrize(
    ("backend", "form"),
    [("vulkan", "E2B"), ("vulkan", "26B"), ("cuda", "E2B"), ("cuda", "31B")],
    indirect=["backend"],
)
def test_devices_give_transformers_logits(backend, tiny, form):
    assert error_of(*tiny(form), backend) < 1e-2


@pytest.mark.parametrize("form", GEMMA4_FORMS)
def test_gguf_files_give_transformers_logits(tiny, tmp_path, form):
    converted = convert(tiny(form)[0], "Q4_0")
    assert error_of(converted.write(tmp_path / "model.gguf"), converted.logits(IDS[:36])) < 5e-3


def test_quantizing_at_load(tiny):
    assert 5e-3 < error_of(*tiny("E2B"), bits=9) < 0.2
    # The budget counts the embedding's own matrix, which stays in floats.
    assert describe(graph_of(tiny("E2B")[0], bits=8))[0] <= 8


@pytest.mark.parametrize("backend", ["vulkan"], indirect=True)
def test_tokens_that_the_device_feeds_back_through_shared_caches_of_8_bits(backend, tiny):
    with closing(Engine(backend, graph_of(tiny("E2B")[0]), 64, kv_bits=8)) as engine:
        tokens = list(engine.generate(IDS[:1], Sampling(), 9))
    logits = oracle_logits(tiny("E2B")[0], IDS[:1] + tokens[:-1])
    assert (logits[range(9), tokens] > logits.max(1) - 0.05).all()


@pytest.mark.parametrize(("form", "outer"), [("31B", "gemma4_unified"), ("E2B", "gemma4")])
def test_multimodal_checkpoints_with_the_first_configs(tiny, tmp_path, form, outer):
    def config(text):
        (own, *_) = text.pop("per_layer_config").values()
        text |= {"global_head_dim": own["head_dim"], "num_global_key_value_heads": 1}
        return {
            "model_type": outer,
            "text_config": text | {"use_bidirectional_attention": "vision"},
        }

    def tensors(text):
        extra = [f"model.{tower}.a" for tower in ("audio_tower", "embed_vision", "vision_embedder")]
        extra += ["model.language_model.layers.3.self_attn.k_proj.weight"] * (form == "E2B")
        moved = {n.replace("model.", "model.language_model.", 1): t for n, t in text.items()}
        return moved | {name: np.ones((2, 2), np.float32) for name in extra}

    folder, expected = tiny(form)
    assert error_of(copy_of(folder, tmp_path, config, tensors), expected) < 5e-3


def test_the_table_and_the_sharing_layers_take_no_device_memory(tiny):
    facts, graph = inspect_model(tiny("E2B")[0], QuantizeOptions())
    assert len(graph.caches) == 2
    assert footprint(graph, CacheShape(1, 64, 1)).vocabulary == 2 * 300 * 128
    assert host_bytes(graph) == 2 * 300 * 4 * 64
    stored = load_file(tiny("E2B")[0] / "model.safetensors").values()
    assert facts["weights"] == sum(tensor.size for tensor in stored if tensor.ndim == 2)


def test_the_map_of_modes_keeps_layers_of_other_shapes_in_their_places(tiny):
    maps = mode_maps(graph_of(tiny("E2B")[0]))
    keys = maps["self_attn.k_proj"]
    filled = (keys != keys[-1, -1]).reshape(len(keys), 4, -1).any(2)
    assert filled.sum(0).tolist() == [2, 4, 0, 0]  # tiles of rows; the last layers share caches


def test_what_cannot_run_is_refused(tiny, tmp_path):
    folder = tiny("E2B")[0]
    for key, value in ("num_kv_shared_layers", 3), ("use_bidirectional_attention", "all"):
        with pytest.raises(ModelError, match=key):
            vkq.load(copy_of(folder, tmp_path, {key: value}.__ror__), backend="numpy")
