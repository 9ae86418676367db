"""BitNet, unpacked, GPTQ and AWQ checkpoints, on the NumPy backend."""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

import vkq
from matrices import mean_kl
from running import graph_of
from tiny_formats import CASES, awq, bitnet, gptq, write_case, write_converted
from tiny_models import VOCABULARY, oracle_logits, write_llama
from vkq.backends import open_backend
from vkq.checkpoints import unpacked
from vkq.checkpoints.finite import require_finite
from vkq.cli import main
from vkq.errors import ModelError
from vkq.graph.passes.fuse import fuse
from vkq.quantize import describe
from vkq.weights.dense import DenseMatrix

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()
LOW_BIT = [name for name, (_, convert) in CASES.items() if convert]
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Written once, and not to be changed."""
    return cache(lambda name: write_case(tmp_path_factory.mktemp(name), name))


def logits_of(folder, **settings):
    with vkq.load(folder, backend="numpy", **settings) as model:
        return model.logits(IDS)


def worst_error(logits, expected):
    return (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def edit_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensor(folder, name, change):
    """None removes it."""
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    tensors[name] = change(tensors[name].copy())
    path.unlink()
    path.write_bytes(safetensors.numpy.save({k: v for k, v in tensors.items() if v is not None}))


def ending_in(value):
    def change(array):
        array.flat[-1] = value
        return array

    return change


@pytest.mark.parametrize("name", LOW_BIT)
def test_weights_are_exact_and_logits_equal_those_of_the_float_twin(case, name):
    stored, twin = case(name)
    graph, true = graph_of(stored), safetensors.numpy.load_file(twin / "model.safetensors")
    modes = {"gptq": f"bipolar{name[4:5]}", "awq": "bipolar4", "unpacked-binary": "binary"}
    mode = next((mode for start, mode in modes.items() if name.startswith(start)), "ternary")
    assert describe(graph)[1] == {mode: 1.0}
    slack = 3e-7 if name.startswith(("bitnet", "falcon")) else 0  # a mean or an inverse rounds
    for projection, _ in graph.block_projections():
        order = projection.transform.permutation
        expected = true[projection.name][:, slice(None) if order is None else order]
        np.testing.assert_allclose(projection.matrix.to_float(), expected, rtol=slack)
    assert worst_error(logits_of(stored, act_bits=16), oracle_logits(twin, IDS)) < 5e-3


@pytest.mark.parametrize("name", ["bitnet-packed", "unpacked-ternary", "gptq2", "awq"])
def test_projections_with_scales_of_their_own_still_fuse(case, name):
    assert len(fuse(graph_of(case(name)[0])).body.ops) == 1 + 2 * 5


@pytest.mark.parametrize("name", ["bitnet-packed", "bitnet-master", "falcon-e-packed"])
@torch.compiler.set_stance("force_eager")
def test_bitnet_equals_transformers_own_linear_classes(tmp_path, name):
    stored, _ = write_converted(tmp_path, *CASES[name], attention_bias=True, hidden_size=256)
    oracle = AutoModelForCausalLM.from_pretrained(stored, dtype=torch.float32)
    x = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    x[:, 200] = 40  # with a scale for each block, the first would be rounded far more finely
    query, _ = next(graph_of(stored).block_projections())
    with torch.no_grad():
        product = oracle.model.layers[0].self_attn.q_proj(torch.tensor(x)).numpy()
        logits = oracle(torch.tensor([IDS])).logits[0].numpy()
    assert worst_error(open_backend("numpy").project(x, query), product) < 1e-5
    assert mean_kl(logits[40:], logits_of(stored)[40:]) < 3e-3


def test_master_weights_stay_float_in_the_layers_that_the_config_names(tmp_path):
    settings = {"linear_class": "autobitlinear", "quantization_mode": "online"}
    kept = ["lm_head", "model.layers.0", "down_proj"]
    convert = partial(bitnet, form="master", modules_to_not_convert=kept, **settings)
    graph = graph_of(write_converted(tmp_path, "llama", convert)[0])
    dense = [isinstance(p.matrix, DenseMatrix) for p, _ in graph.block_projections()]
    assert dense == [True] * 7 + [False] * 6 + [True]
    assert all(isinstance(p.matrix, DenseMatrix) for p in graph.vocabulary_projections())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_detection_needs_every_weight_to_fit(dtype):
    values = np.random.default_rng(0).choice([-1.0, 1.0], (700, 200))
    values *= 0.1 + 0.01 * (np.arange(200) // 32)
    values[:, 32:64] = 0  # a group of zeros does not make it ternary

    def detect():
        tensor = torch.tensor(values, dtype=dtype)
        array = (tensor.view(torch.uint16) if dtype == torch.bfloat16 else tensor).numpy()
        if found := unpacked.as_low_bit(DenseMatrix(array)):
            packed = found.packed()
            np.testing.assert_array_equal(packed.to_float(), tensor.float())
            return packed.modes_used[0].name, packed.group
        return None

    assert detect() == ("binary", 32)
    values[-1, -1] = -0.0
    assert detect() == ("ternary", 32)
    values[-1, -1] = 0.05
    assert detect() is None


def test_detection_reads_only_a_few_rows_of_an_ordinary_matrix(monkeypatch):
    rows, survey = [], unpacked._scan
    monkeypatch.setattr(unpacked, "_scan", lambda a, size: rows.append(len(a)) or survey(a, size))
    ordinary = np.random.default_rng(0).random((999, 64), np.float32)
    assert unpacked.as_low_bit(DenseMatrix(ordinary)) is None
    assert sum(rows) <= 4


def test_gptq_versions_agree_and_a_mislabelled_one_is_refused(tmp_path):
    folders = [
        write_converted(tmp_path / version, "llama", partial(gptq, sym=True, version=version))[0]
        for version in ("gptq", "gptq_v2")
    ]
    for folder, word in zip(folders, (0x77777777, 0x88888888), strict=True):
        zeros = safetensors.numpy.load_file(folder / "model.safetensors")[f"{UP}.qzeros"]
        assert (zeros.view(np.uint32) == word).all()
    np.testing.assert_array_equal(*map(logits_of, folders))
    edit_settings(folders[1], checkpoint_format="gptq")
    with pytest.raises(ModelError, match="qzeros is inconsistent.*point 9.*checkpoint_format"):
        graph_of(folders[1])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("falcon-e-packed", {"offline_quantization": True}, "no linear_class"),
        ("bitnet-packed", {"linear_class": "other"}, "linear_class .* bitlinear or autobitlinear"),
        ("bitnet-packed", {"use_rms_norm": True}, "use_rms_norm"),
        ("bitnet-master", {"modules_to_not_convert": [".*mlp"]}, "plain layer names"),
        ("gptq2", {"bits": 5}, "5 bits"),
        ("gptq2", {"bits": 4}, "scales has shape .* check bits"),
        ("gptq2", {"group_size": 32}, "scales has shape .* group_size"),
        ("gptq2", {"group_size": 24}, "group_size 24"),
        ("gptq2", {"checkpoint_format": "marlin"}, "gptq or gptq_v2, not 'marlin'"),
        ("gptq2", {"dynamic": {"-:.*mlp": {}}}, "dynamic"),
        ("gptq2", {"rotation": "hadamard"}, "rotation"),
        ("gptq2", {"activation": {"mode": "w4afp8"}}, "activation"),
        ("awq", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("awq", {"version": "gemv"}, "'gemv'.*use .* 'gemm'"),
        ("awq", {"quant_method": "compressed-tensors"}, "'compressed-tensors'"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, name, changes, message):
    folder, _ = write_case(tmp_path, name)
    edit_settings(folder, **changes)
    with pytest.raises(ModelError, match=message):
        graph_of(folder)


@pytest.mark.parametrize("convert", [partial(gptq, bits=3), partial(awq, sym=True)])
def test_zero_points_of_three_bit_gptq_and_of_symmetric_awq(tmp_path, convert):
    stored, twin = write_converted(tmp_path, "llama", convert)
    true = safetensors.numpy.load_file(twin / "model.safetensors")
    for projection, _ in graph_of(stored).block_projections():
        np.testing.assert_array_equal(projection.matrix.to_float(), true[projection.name])


@pytest.mark.parametrize(
    ("name", "file", "weights", "keys"),
    [
        ("gptq2", "quantize_config.json", "gptq_model-2bit-16g", {}),
        ("awq", "quant_config.json", "awq_w4_g64", {"bits": "w_bit", "group_size": "q_group_size"}),
    ],
)
def test_a_tools_own_files_serve(case, tmp_path, name, file, weights, keys):
    stored, twin = case(name)
    settings = json.loads((stored / "config.json").read_text())["quantization_config"]
    settings = {keys.get(k, k): v for k, v in settings.items() if k != "quant_method"}
    (tmp_path / file).write_text(json.dumps(settings))
    shutil.copy(twin / "config.json", tmp_path)
    shutil.copy(stored / "model.safetensors", tmp_path / f"{weights}.safetensors")
    np.testing.assert_array_equal(logits_of(tmp_path), logits_of(stored))

    shutil.copy(stored / "config.json", tmp_path)
    for change, message in ({"rotation": "random"}, "rotation"), ({"bits": 8}, "bits is"):
        (tmp_path / file).write_text(json.dumps(settings | change))
        with pytest.raises(ModelError, match=f"{message}.* in .*{file}"):
            graph_of(tmp_path)


def test_the_config_chooses_among_sets_of_weights(case, tmp_path):
    stored, _ = case("llama")
    config = json.loads((stored / "config.json").read_text())
    shutil.copy(stored / "model.safetensors", tmp_path / "b.safetensors")
    (tmp_path / "a.safetensors").touch()

    def logits_with(**keys):
        (tmp_path / "config.json").write_text(json.dumps(config | keys))
        return logits_of(tmp_path)

    with pytest.raises(ModelError, match="several .*a.safetensors, b.safetensors"):
        logits_with()
    with pytest.raises(ModelError, match="outside its folder"):
        logits_with(transformers_weights="../b.safetensors")
    (tmp_path / "model.safetensors").touch()
    named = logits_with(transformers_weights="b.safetensors")
    np.testing.assert_array_equal(named, logits_of(stored))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match="adapter_config.json"):
        logits_of(tmp_path)


def test_quantized_weights_with_no_settings_are_refused(tmp_path):
    stored, twin = write_case(tmp_path, "awq")
    (twin / "config.json").replace(stored / "config.json")
    with pytest.raises(ModelError, match="no quantization_config"):
        graph_of(stored)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("llama", "weight", ending_in(np.nan), "NaN"),
        ("unpacked-ternary", "weight", lambda w: np.full_like(w, np.inf), "NaN or infinity"),
        ("bitnet-master", "weight", ending_in(np.nan), "NaN"),
        ("bitnet-packed", "weight", ending_in(0b11010101), "not ternary"),
        ("bitnet-values", "weight", ending_in(0.5), "not ternary"),
        ("bitnet-packed", "weight", lambda w: w[1:], r"\[188, 128\]"),
        ("bitnet-packed", "weight_scale", lambda s: None, "missing"),
        ("bitnet-bitlinear", "weight_scale", ending_in(0), "finite scale"),
        ("gptq2", "scales", ending_in(np.inf), "NaN or infinity"),
        ("gptq2", "qzeros", lambda z: None, "missing"),
        ("gptq2", "qweight", lambda w: w.astype(np.float32), "F32"),
        ("gptq2", "qweight", lambda w: w[:0], "not a matrix"),
        ("gptq2", "g_idx", ending_in(-1), "each group"),
        ("gptq2", "bias", ending_in(1), "unused"),
        ("awq", "qzeros", lambda z: z[:1], "shape"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, name, part, change, message):
    folder, _ = write_case(tmp_path, name)
    edit_tensor(folder, f"{UP}.{part}", change)
    with pytest.raises(ModelError, match=f"{UP}.{part} .*{message}"):
        vkq.load(folder, backend="numpy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_the_scan_tells_the_largest_floats_from_what_is_not_finite(dtype, value):
    tensor = torch.tensor([1, -1] * 99999, dtype=dtype) * torch.finfo(dtype).max
    array = (tensor.view(torch.uint16) if dtype == torch.bfloat16 else tensor).numpy()
    require_finite("w", array)
    tensor[-1] = value
    with pytest.raises(ModelError, match="tensor w "):
        require_finite("w", array)


def test_head_bits_alone_change_only_the_head(case):
    stored, _ = case("bitnet-packed")
    before, after = graph_of(stored), graph_of(stored, head_bits=6)
    assert isinstance(before.vocabulary_projections()[-1].matrix, DenseMatrix)
    (table,) = after.vocabulary_projections()
    assert table.matrix.modes_used[0].name == "bipolar6"
    for (a, _), (b, _) in zip(before.block_projections(), after.block_projections(), strict=True):
        np.testing.assert_array_equal(a.matrix.to_float(), b.matrix.to_float())
        assert b.transform.token_scale
    assert 0 < mean_kl(logits_of(stored), logits_of(stored, head_bits=8)) < 5e-3


@pytest.mark.parametrize(
    ("name", "request_"),
    [
        ("bitnet-packed", {"bits": 2.25}),
        ("bitnet-packed", {"mode": "ternary"}),
        ("gptq2", {"mode": "quaternary"}),
        ("awq", {"bits": 8}),
    ],
    ids=str,
)
def test_a_request_that_the_weights_already_meet_leaves_them_alone(case, caplog, name, request_):
    stored, _ = case(name)
    np.testing.assert_array_equal(logits_of(stored, head_bits=16, **request_), logits_of(stored))
    assert (
        graph_of(stored, **request_).vocabulary_projections()[-1].matrix.modes_used[0].planes == 8
    )
    assert not caplog.records


def test_requantizing_act_order_weights_equals_quantizing_their_twin(case):
    stored, twin = case("gptq3-act-order")
    assert describe(graph_of(stored, bits=2.5))[0] <= 2.5
    np.testing.assert_array_equal(logits_of(stored, bits=2.5), logits_of(twin, bits=2.5))


def test_quantized_gpt2_stays_close(case):
    folder, _ = case("gpt2")
    for _ in "quantized", "cached":
        assert 0 < mean_kl(oracle_logits(folder, IDS), logits_of(folder, bits=8.5)) < 3e-3


def inspect(*arguments):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_inspect_gives_the_true_size_of_each_matrix(case):
    stored, _ = case("bitnet-packed")
    facts = json.loads(inspect(stored, "--json").stdout)
    rows, weights = 2 * (3 * 128 + 2 * 192 + 2 * 64), 2 * 128 * (2 * 128 + 2 * 64 + 3 * 192)
    assert (facts["architecture"], facts["layers"], facts["kv_heads"]) == ("bitnet", 2, 2)
    assert facts["weights"] == weights + VOCABULARY * 128  # the tied head counts once
    assert facts["bytes"] == weights // 4 + 4 * rows + 4 * VOCABULARY * 128
    assert facts["bits_per_weight"] == (2 * weights + 32 * rows) / weights
    assert len(facts["matrices"]) == 15
    up = {"name": f"{UP}.weight", "shape": [192, 128], "bits_per_weight": 2.25}
    assert up | {"modes": {"ternary": 1.0}} in facts["matrices"]
    lines = [" ".join(line.split()) for line in inspect(stored).stdout.splitlines()]
    assert f"{UP} 192 x 128 2.25 ternary 100%" in lines


def test_inspect_shows_a_quantized_model_and_warnings_are_single_lines(case, tmp_path):
    result = inspect(write_llama(tmp_path), "--bits", 4.5, "--json")
    assert json.loads(result.stdout)["bits_per_weight"] == 4.5 and "Warning" not in result.stderr
    said = inspect(case("awq")[0], "--bits", 3).stderr.splitlines()
    assert [line.startswith("Warning: ") for line in said if "already quantized" in line] == [True]
