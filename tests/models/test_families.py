"""What sets some families apart, and every family on the devices and through quantizing."""

import json
from functools import cache

import numpy as np
import pytest
import safetensors
from click.testing import CliRunner

import vkq
from gguf_files import convert, write_gguf
from matrices import relative_error
from running import IDS as MANY_IDS
from running import graph_of, logits_in_steps
from tiny_formats import awq, gptq, write_converted
from tiny_models import (
    ARCHITECTURES,
    CHAT_TEMPLATE,
    oracle_logits,
    write_model,
    write_multimodal,
)
from vkq.cli import main
from vkq.errors import ModelError
from vkq.graph.fused import Part
from vkq.graph.passes.fuse import fuse
from vkq.graph.passes.simplify import simplify
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.calibrate import text

IDS = MANY_IDS[:70]
IN_BACKEND_TESTS = "llama", "qwen2", "gpt2"
SHORT, LONG = np.linspace(1, 1.5, 12).tolist(), np.linspace(1.2, 8, 12).tolist()
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model's folder and its logits in transformers. The folder is not to be changed."""

    @cache
    def write(model_type):
        folder = write_model(tmp_path_factory.mktemp(model_type), model_type, tokenizer=False)
        return folder, oracle_logits(folder, IDS)

    return write


def error_of(model, expected, **options):
    """The worst position's. An f16 KV cache leaves up to 5e-3."""
    with vkq.load(model, backend="numpy", **options) as loaded:
        return max(map(relative_error, loaded.logits(IDS[: len(expected)]), expected))


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}


@pytest.mark.parametrize("device", ["vulkan", "cuda"])
@pytest.mark.parametrize("model_type", [t for t in ARCHITECTURES if t not in IN_BACKEND_TESTS])
def test_each_device_agrees_with_transformers(request, tiny, device, model_type):
    get = request.getfixturevalue
    backend = get("open_vulkan")("dot") if device == "vulkan" else get("cuda")
    folder, expected = tiny(model_type)
    got = logits_in_steps(backend, graph_of(folder), IDS[:36], [35, 1])
    assert max(map(relative_error, got, expected)) < 1e-2


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_quantizing_at_load(tiny, model_type):
    assert 5e-3 < error_of(*tiny(model_type), bits=8) < 0.2


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_layer_fuses_into_few_ops(tiny, model_type):
    """Output norms add two. Whole-row norms keep V apart. A `Part` has no kernel."""
    most = {"gemma2": 7, "gemma3_text": 7, "olmo2": 12, "olmo3": 12, "qwen3_5_text": 8, "lfm2": 7}
    most |= {"gemma4_text": 10}
    most = most.get(model_type, 5)
    graph = fuse(simplify(graph_of(tiny(model_type)[0]), context=32))
    assert max(len(layer.ops) - len(layer.find(Part)) for layer in graph.layers) <= most


def test_longrope_follows_the_allocated_context(tmp_path):
    settings = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}
    folder = write_model(tmp_path, "phi3", tokenizer=False, **settings)
    file = convert(folder).write(tmp_path / "model.gguf")
    long, short = oracle_logits(folder, IDS), oracle_logits(folder, IDS[:32])
    assert relative_error(long[:32], short) > 0.1
    for model in folder, file:
        assert error_of(model, long) < 5e-3
        assert error_of(model, long[:32], context=33) < 5e-3
        assert error_of(model, short, context=32) < 5e-3
    first = {"rope_scaling": {"type": "su", "short_factor": SHORT, "long_factor": LONG}}
    first |= {"partial_rotary_factor": 0.75}
    edit_json(folder / "config.json", lambda c: without(c, "rope_parameters") | first)
    assert error_of(folder, long) < 5e-3


@pytest.mark.parametrize("format_", [awq, lambda *layer: gptq(*layer, desc_act=True)])
def test_phi3s_stacked_matrices_split_in_low_bit_formats(tmp_path, format_):
    stored, twin = write_converted(tmp_path, "phi3", format_, tokenizer=False)
    assert error_of(stored, oracle_logits(twin, IDS), act_bits=16) < 5e-3


@pytest.mark.parametrize(("model_type", "period"), [("gemma3_text", 6), ("olmo3", 4)])
def test_configs_and_files_that_state_no_pattern(tmp_path, model_type, period):
    """As transformers 4 and the first converters wrote them."""
    scaling = ARCHITECTURES[model_type]["rope_parameters"]["full_attention"]
    older = {"rope_scaling": without(scaling, "rope_theta")}
    sizes = {"num_hidden_layers": period, "layer_types": None, "rope_parameters": None}
    folder = write_model(tmp_path, model_type, tokenizer=False, **sizes, **older)
    converted = convert(folder)
    unstated = [key for key in converted.metadata if key.endswith(("_pattern", "_swa"))]
    file = converted.write(tmp_path / "model.gguf", dict.fromkeys(unstated))
    dropped = "rope_parameters", "layer_types", "tie_word_embeddings"
    edit_json(folder / "config.json", lambda c: without(c, *dropped) | older)
    for model in folder, file:
        assert error_of(model, converted.logits(IDS)) < 1e-2


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_27b_gemmas_scale_scores_by_the_hidden_size(tmp_path, name, layers):
    keys = {"embedding_length": 4608, "attention.head_count": 32, "attention.key_length": 128}
    keys |= {"context_length": 64, "feed_forward_length": 64}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
    for count, scalar in (layers, 144), (26, 128):
        metadata = {f"{name}.{key}": v for key, v in (keys | {"block_count": count}).items()}
        file = write_gguf(tmp_path / f"{count}.gguf", metadata | {"general.architecture": name}, {})
        assert open_checkpoint(file).config.count("query_pre_attn_scalar") == scalar


@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.parametrize(
    ("outer", "inner"),
    [("gemma3", "gemma3_text"), ("mistral3", "ministral3"), ("mistral3", "mistral")],
)
def test_the_language_model_of_a_multimodal_checkpoint(
    tmp_path, tiny, outer, inner, published_names
):
    text_folder, expected = tiny(inner)
    write_multimodal(tmp_path, text_folder, outer, published_names=published_names)
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        prefix = "language_model.model" if published_names else "model.language_model"
        assert f"{prefix}.norm.weight" in file.keys()  # noqa: SIM118 (it is no dict)
    assert error_of(tmp_path, expected) < 5e-3


def test_an_unknown_language_model_is_refused_before_its_weights_are_read(tmp_path):
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="model_type in text_config .* not 'mistral4'"):
        build_graph(open_checkpoint(tmp_path))


@pytest.mark.parametrize("source", ["gguf", "multimodal"])
def test_a_saved_gemma_adds_the_norms_one_exactly_once(tmp_path, monkeypatch, tiny, source):
    for name, value in {"TOKENS": {"normal": 256}, "_ENOUGH_TOKENS": 256, "_CHUNK": 32}.items():
        monkeypatch.setattr(text, name, value)
    folder, expected = tiny("gemma3_text")
    if source == "gguf":
        model = convert(folder).write(tmp_path / "model.gguf")
    else:
        model = write_multimodal(tmp_path / "float", folder, "gemma3")
    arguments = ["quantize", model, "-o", tmp_path / "saved", "--bits", 8, "--backend", "numpy"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert error_of(tmp_path / "saved", expected) < 0.2


def test_a_processors_chat_template_and_a_familys_end_of_turn(tmp_path):
    folder = write_model(tmp_path, "gemma3_text")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|im_start|>", "<end_of_turn>"))
    tokenizer = open_checkpoint(folder).tokenizer
    assert tokenizer.template.source == CHAT_TEMPLATE
    assert tokenizer.stop_ids == {1, 2}


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("granite", {"granite.rope.scaling.finetuned": False}, "attention uses RoPE"),
        ("granite", {"granite.attention.sliding_window": 8}, "the whole context"),
        ("gemma3_text", {"gemma3.attn_logit_softcapping": 50.0}, "softcapping .* not supported"),
        ("olmo3", {"olmo2.attention.sliding_window_pattern": [True]}, "a list of 2 flags"),
        ("phi3", {"phi3.rope.scaling.attn_factor": 1.2}, "LongRoPE's factors"),
    ],
    ids=str,
)
def test_gguf_keys_that_a_family_cannot_honour_are_refused(
    tmp_path, tiny, model_type, keys, message
):
    file = convert(tiny(model_type)[0]).write(tmp_path / "model.gguf", keys)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(file)
