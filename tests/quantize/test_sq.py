"""SQ-format on the host: its packing, its quantizer, its activations, and the commands."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import vkq
from environment import DATA
from matrices import mean_kl, relative_error
from sq_matrices import random_sq
from tiny_models import oracle_logits, write_llama, write_model
from vkq.checkpoints import packed_tensors, saved
from vkq.cli import main
from vkq.errors import ModelError
from vkq.graph.passes.fuse import fuse
from vkq.models import build_graph, open_checkpoint
from vkq.quantize.calibrate import text
from vkq.quantize.gptq import Factor
from vkq.quantize.outliers import gather_outliers
from vkq.quantize.sq import round_sq
from vkq.weights.sq import BANKS, SqFormat
from vkq.weights.transform import InputTransform

# A random one-layer Llama of width 160, after `vkq quantize --format sq --sparsity 0.875 --bank 16
# --high-bits 7 --low-bits 3 --act-sparsity 0.6`. Later versions must open it: never rewrite it.
FIXTURE = DATA / "saved-v2"
UP = "model.layers.0.mlp.up_proj.weight"
IDS = list(range(3, 60, 3))
LOUD = slice(5, None, 8)  # input channels that the test's model makes large


@st.composite
def formats(draw):
    bank, low = draw(st.sampled_from(BANKS)), draw(st.integers(2, 4))
    return SqFormat(bank, draw(st.integers(1, bank // 2)), draw(st.integers(low + 1, 8)), low)


@examples(max_examples=60)
@given(formats(), st.sampled_from([64, 128]), st.integers(1, 70))
def test_any_format_holds_its_weights_in_the_bits_that_it_claims(sq, width, rows):
    matrix, weights = random_sq(np.random.default_rng(rows), sq, rows, 256, width, scaled=True)
    np.testing.assert_allclose(matrix.to_float(), weights, rtol=1e-6)
    part = matrix.row_slice(32 * (rows > 32), 70).column_slice(128, 256)
    np.testing.assert_allclose(part.to_float(), weights[32 * (rows > 32) :, 128:], rtol=1e-6)
    assert matrix.marks_match()
    high_bits = -(-width // sq.bank * sq.kept * sq.high_bits // 32) * 32
    low_bits = -(-rows // 32) * 32 * 256 * sq.low_bits
    assert 8 * matrix.nbytes == low_bits + rows * 256 // width * (high_bits + 16 + 8)


def quantized(weights, hessian, sq):
    return round_sq(weights, Factor.of(hessian, 4096, 64), np.zeros_like(weights), sq, 64)


def high_places(matrix):
    """A mask of the weights that change with the table of high weights."""
    return replace(matrix, highs=~matrix.highs).values() != matrix.values()


def test_large_weights_and_sensitive_columns_are_kept_high():
    weights = np.random.default_rng(0).uniform(-1, 1, (40, 128)).astype(np.float32)
    weights[:, 3::16] = 9
    sensitivity = np.where(np.arange(128) % 16 == 8, 40, 1).astype(np.float32)
    matrix = quantized(weights, np.diag(sensitivity), SqFormat(16, 2, 8, 4))
    wanted = np.isin(np.arange(128) % 16, (3, 8))
    assert (high_places(matrix) == wanted).mean() > 0.995
    errors = np.abs(matrix.to_float() - weights)
    assert errors[:, wanted].mean() < 0.6 * errors[:, ~wanted].mean() < 0.03


@pytest.mark.parametrize("sparsity, threshold", [(0.5, 0.674), (0.75, 1.150), (0.875, 1.534)])
def test_the_error_is_what_the_grids_should_give_a_gaussian(sparsity, threshold):
    weights = np.random.default_rng(1).standard_normal((64, 256), np.float32)
    matrix = quantized(weights, np.eye(256, dtype="f4"), SqFormat.of(64, sparsity))
    ideal = sparsity * (2 * threshold / 15) ** 2 / 12  # 15 levels over all that is not kept high
    assert 0.7 * ideal < np.square(matrix.to_float() - weights).mean() < 1.3 * ideal


def test_feedback_lowers_the_error_of_the_output():
    random = np.random.default_rng(2)
    mixing = random.normal(size=(128, 128)) * np.geomspace(1, 0.02, 128)[:, None]
    x = (random.normal(size=(4096, 128)) @ mixing).astype(np.float32)
    weights, sq = random.standard_normal((40, 128), np.float32), SqFormat.of(32, 0.75)
    fed, nearest = (
        quantized(weights, h, sq).to_float() for h in (x.T @ x, np.eye(128, dtype="f4"))
    )
    assert np.square(x @ (fed - weights).T).sum() < 0.6 * np.square(x @ (nearest - weights).T).sum()


@pytest.mark.parametrize("size", [0, 1e-9, 1e-5])
def test_dead_and_tiny_weights_stay_small(size):
    weights = np.random.default_rng(3).uniform(-size, size, (5, 64)).astype(np.float32)
    matrix = quantized(weights, np.eye(64, dtype="f4"), SqFormat.of())
    assert matrix.marks_match() and np.abs(matrix.to_float() - weights).max() <= min(size, 1e-6)


@pytest.mark.parametrize("inputs", [64, 100, 330])
def test_outlier_channels_come_first_and_the_rest_are_spread(inputs):
    harm = np.random.default_rng(4).permutation(inputs)
    order = gather_outliers(harm.astype(float), 1, 64)
    assert sorted(order) == list(range(inputs))
    assert harm[order[:64]].min() == inputs - 64
    if inputs > 256:
        assert np.ptp(harm[order[64:320]].reshape(4, 64).mean(1)) < 2


def test_dynamic_masks_follow_each_token():
    x = np.random.default_rng(5).uniform(-1, 1, (3, 128)).astype(np.float32)
    large = np.arange(128) % 16 == np.arange(3)[:, None]
    x[large] = np.linspace(5, 12, 24)
    errors = np.abs(InputTransform(4, wide_in_block=4).apply(x, 128, 64) - x)
    assert errors[large].max() <= 12 / 127 / 2
    assert 1 / 32 < errors[~large].max() <= 1 / 16  # half a step of 16 levels from -1 to 1


@pytest.fixture(scope="module", autouse=True)
def _short_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "TOKENS", {"normal": 1024})
        patch.setattr(text, "_CHUNK", 64)
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model whose norms make an eighth of their channels large."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 192, "intermediate_size": 300, "head_dim": 48}
    write_llama(folder, tokenizer=False, num_hidden_layers=1, **sizes)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in "input_layernorm", "post_attention_layernorm":
        tensors[f"model.layers.0.{name}.weight"][:] = 0.4
        tensors[f"model.layers.0.{name}.weight"][LOUD] = 3
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def command(words, *others, status=0):
    arguments = [*words.split(), *map(str, others)]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def quantize(model, folder, options):
    done = command(f"quantize --backend numpy --json {options}", model, "-o", folder)
    return json.loads(done.stdout)


def logits_of(model, backend="numpy", **settings):
    with vkq.load(model, backend=backend, **settings) as loaded:
        return loaded.logits(IDS)


def version_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["format_version"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_sq_weights_are_saved_opened_fused_inspected_and_compared(llama, tmp_path, model_type):
    out, source = tmp_path / "sq", llama
    if model_type == "gpt2":
        source = write_model(tmp_path / "float", "gpt2", tokenizer=False, num_hidden_layers=1)
    made = quantize(source, out, "--format sq --sparsity 0.75")
    assert made["modes"] == {"sq8/4": 1} and version_of(out) == 2
    assert made["sq"] == [{"bank": 32, "sparsity": 0.75, "high_bits": 8, "low_bits": 4}]
    assert relative_error(logits_of(out), oracle_logits(source, IDS)) < 0.1
    graph = build_graph(open_checkpoint(out))
    assert len(fuse(graph).body.ops) == (1 + 5 if model_type == "gpt2" else 1 + 6)

    tensors = safetensors.numpy.load_file(out / "model.safetensors")
    parts = (".words", ".highs", ".ratios", ".scales", ".smoothing")
    stored = sum(a.nbytes for name, a in tensors.items() if ".0." in name and name.endswith(parts))
    weights = sum(projection.rows * inputs for projection, inputs in graph.block_projections())
    assert made["bits_per_weight"] == 8 * stored / weights
    shown = command("inspect", out, "--plot", tmp_path / "modes.png").stdout
    assert f"{8 * stored / weights:.2f} bits" in shown and "sparsity 0.75 in banks of 32" in shown
    compared = json.loads(command("compare --json", source, out).stdout)["tensors"]
    assert all(0.99 < tensor["cosine"] < 1 for tensor in compared)


def test_an_sq_model_is_not_taken_for_its_low_mode(tmp_path):
    assert quantize(FIXTURE, tmp_path / "out", "--mode bipolar3")["modes"] == {"bipolar3": 1}
    assert version_of(tmp_path / "out") == 1
    assert "(bipolar3 100%)" in command("inspect --mode bipolar3", FIXTURE).stdout
    assert mean_kl(logits_of(FIXTURE, act_bits=16), logits_of(FIXTURE, mode="bipolar8")) < 0.002


def test_masks_win_back_much_of_what_narrow_activations_lose(llama, tmp_path):
    options = {"plain": "--act-bits 4", "static": "--act-sparsity 0.67"}
    options["dynamic"] = "--act-sparsity 0.75 --act-masks dynamic"
    made = {k: quantize(llama, tmp_path / k, f"--mode bipolar8 {v}") for k, v in options.items()}
    lost = {name: facts["kl_divergence"] for name, facts in made.items()}
    assert lost["dynamic"] < lost["static"] < 0.5 * lost["plain"]
    assert [version_of(tmp_path / name) for name in options] == [1, 2, 2]
    assert made["dynamic"]["act_sparsity"] == 0.75 and "act_sparsity" not in made["plain"]
    transform = open_checkpoint(tmp_path / "static").projection(UP[:-7], 300, 192).transform
    assert transform.wide_blocks == 1
    assert set(range(192)[LOUD]) <= set(transform.permutation[:64])

    with pytest.raises(vkq.Error, match="dynamic activation masks.*--backend numpy"):
        logits_of(tmp_path / "dynamic", "vulkan")


def test_a_budget_counts_the_permutation(llama, tmp_path):
    options = "--act-sparsity 0.75 --backend numpy -o"
    refusal = command(f"quantize --bits 1 {options}", tmp_path / "no", llama, status=1).stderr
    for bits in float(refusal.split("at least ")[1].split()[0]), 4:
        made = quantize(llama, tmp_path / "out", f"--bits {bits} --act-sparsity 0.75")
        assert bits - 0.05 < made["bits_per_weight"] <= bits


@pytest.mark.parametrize(
    "options, message",
    [
        ("--format sq --bits 4", "leave out --bits"),
        ("--bits 4 --bank 32", "--bank belongs to SQ-format: add --format sq"),
        ("--format sq --bank 0", "4, 8, 16, 32 or 64"),
        ("--format sq --sparsity 0.9", "multiple of 1/32 from 0.5 to 0.96875"),
        ("--format sq --sparsity 0.25", "from 0.5"),
        ("--format sq --sparsity nan", "from 0.5"),
        ("--format sq --low-bits 1", "2, 3 or 4"),
        ("--format sq --high-bits 4", "5 to 8"),
        ("--bits 4 --act-sparsity 1", "between 0 and 1"),
        ("--bits 4 --act-sparsity 0.5 --act-bits 8", "from 1 to 7"),
        ("--bits 4 --act-masks static", "add --act-sparsity"),
        ("--bits 4 --act-sparsity 0.5 --act-masks dynamic --backend vulkan", "--backend numpy"),
    ],
)
def test_bad_options_leave_nothing_behind(tmp_path, options, message):
    words = f"quantize --backend numpy {options} -o"
    assert message in command(words, tmp_path / "out", FIXTURE, status=1).stderr
    assert not any(tmp_path.iterdir())


def test_version_2_gives_the_logits_that_it_always_gave():
    expected = np.load(FIXTURE.with_name("saved-v2-logits.npy"))
    assert np.abs(logits_of(FIXTURE, act_bits=16) - expected).max() < 0.02
    assert 1e-4 < mean_kl(expected, logits_of(FIXTURE)) < 0.04


def test_the_file_is_as_the_docs_describe_it():
    with safetensors.safe_open(FIXTURE / "model.safetensors", "np") as file:
        entry = json.loads(file.metadata()["matrices"])[UP]
        words, highs, ratios, scales = (
            file.get_tensor(f"{UP}.{part}") for part in ("words", "highs", "ratios", "scales")
        )
    assert entry["sq"] == {"bank": 16, "kept": 2, "high_bits": 7, "low_bits": 3}
    row, block, weights = 37, 1, np.zeros(64)
    planes = words.reshape(5, 3, 3, 32, 2)[row // 32, block, :, row % 32].tolist()
    fields = int.from_bytes(highs[row, block].tobytes(), "little")
    for word, bit in np.ndindex(2, 32):
        code = sum((plane[word] >> bit & 1) << p for p, plane in enumerate(planes))
        value = (code - 4) * int(ratios[row, block])
        if code == 0:
            value, fields = (fields & 63) - (fields & 64), fields >> 7
        weights[32 * word + 4 * (bit % 8) + bit // 8] = value * float(scales[row, block])
    matrix = open_checkpoint(FIXTURE).projection(UP[:-7], 160, 160).matrix
    np.testing.assert_allclose(matrix.to_float()[row, 64:128], weights, rtol=1e-6)


@pytest.mark.parametrize(
    "part, change, message",
    [
        ("highs", lambda array: array[..., :-1], "invalid highs"),
        ("ratios", lambda array: array + 100, "invalid ratios"),
        ("words", lambda array: array | 1, "invalid marks"),
        ("modes", lambda array: array + 1, "invalid words"),
        ("wide_blocks", lambda count: 4, "invalid wide_blocks"),
        ("sq", lambda settings: settings | {"bank": 5}, "a bank is"),
    ],
)
def test_parts_that_disagree_are_refused(tmp_path, monkeypatch, part, change, message):
    source, encode = open_checkpoint(FIXTURE), packed_tensors.encode
    graph = build_graph(source)

    def wrongly(projections):
        index, arrays = encode(projections)
        holder, key = (index[UP], part) if part in index[UP] else (arrays, f"{UP}.{part}")
        holder[key] = change(holder[key])
        return index, arrays

    monkeypatch.setattr(packed_tensors, "encode", wrongly)
    every = [*graph.vocabulary_projections(), *(p for p, _ in graph.block_projections())]
    saved.write_saved(tmp_path, source, every, {})
    with pytest.raises(ModelError, match=f"{UP}: {message}"):
        logits_of(tmp_path)
