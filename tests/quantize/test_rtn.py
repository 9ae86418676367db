import re
from dataclasses import replace

import numpy as np
import pytest

from tiny_models import write_llama
from vkq.errors import InputError, ModelError
from vkq.graph.ops import Matmul
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import describe, quantize_graph, rtn
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import WHOLE_ROW
from vkq.weights.transform import FLOAT_ACTIVATIONS, InputTransform

# The least mean squared error of a uniform grid on a unit Gaussian.
GAUSSIAN_ERROR = {
    "binary": 0.3634,
    "ternary": 0.1902,
    "quaternary": 0.1188,
    "bipolar3": 0.03744,
    "bipolar4": 0.01154,
    "bipolar5": 0.003490,
    "bipolar8": 0.0000877,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def tiny_graph(folder, **settings):
    return build_graph(open_checkpoint(write_llama(folder, tokenizer=False, **settings)))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return tiny_graph(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """No size is a whole number of tiles, blocks or groups."""
    sizes = {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("ragged")
    return tiny_graph(folder, intermediate_size=170, tie_word_embeddings=True, **sizes)


def quantize(graph, fingerprint="weights", **settings):
    return quantize_graph(graph, fingerprint=fingerprint, **settings)


def blocks(graph):
    return [projection for projection, _ in graph.block_projections()]


def with_weights(graph, change):
    return graph.map_projections(
        lambda p: replace(p, matrix=DenseMatrix(np.float32(change(p.name, p.matrix.to_float()))))
    )


def effective_weights(projection, inputs):
    """What the projection multiplies its raw input by."""
    transform = replace(projection.transform, act_bits=FLOAT_ACTIVATIONS)
    basis = transform.apply(np.eye(inputs, dtype=np.float32), projection.columns, projection.width)
    return projection.matrix.to_float() @ basis.T


def squared_error(original, quantized):
    weights = original.matrix.to_float()
    error = effective_weights(quantized, original.columns) - weights
    return np.square(error).sum() / np.square(weights).sum()


@pytest.mark.parametrize("mode", GAUSSIAN_ERROR)
def test_the_search_beats_the_best_fixed_grid(graph, mode):
    result = quantize(graph, mode=mode)
    assert describe(result)[1] == {mode: 1.0}
    errors = [squared_error(*pair) for pair in zip(blocks(graph), blocks(result), strict=True)]
    assert 0.3 * GAUSSIAN_ERROR[mode] < np.mean(errors) < 1.02 * GAUSSIAN_ERROR[mode]
    assert {p.columns: p.matrix.group for p in blocks(result)} == {128: 128, 192: 64}


@pytest.mark.parametrize(
    ("bits", "mode", "group"),
    [
        (1.3, "binary", 64),
        (2.0, "binary", 32),
        (2.25, "quaternary", 64),
        (4.0, "bipolar3", 32),
        (4.49, "bipolar4", 64),
        (4.5, "bipolar4", 32),
        (16, "bipolar8", 32),
        (1.12, "binary", WHOLE_ROW),
    ],
)
def test_a_budget_takes_the_widest_mode_then_the_finest_group(graph, bits, mode, group):
    result = quantize(graph, bits=bits)
    assert describe(result)[0] <= bits
    assert {(p.matrix.modes_used[0].name, p.matrix.group) for p in blocks(result)} == {
        (mode, group)
    }


def test_true_bits_count_scales_and_padding(graph, ragged):
    assert describe(graph) == (32, {"float32": 1.0})
    assert describe(quantize(graph, bits=4.5)) == (4.5, {"bipolar4": 1.0})
    stored = [(72, 96, 128), (24, 32, 128), (24, 32, 128), (72, 96, 128)]  # q, k, v, o
    stored += [(170, 192, 128), (170, 192, 128), (72, 96, 192)]
    bits = sum(
        2 * high * wide + 16 * rows * (1 if wide == 128 else 3) for rows, high, wide in stored
    )
    weights = 72 * (2 * 72 + 2 * 24 + 3 * 170)
    assert describe(quantize(ragged, "ragged", mode="ternary")) == (bits / weights, {"ternary": 1})


@pytest.mark.parametrize("bits", [2.5, 4.5, 6, 9])
def test_a_budget_holds_with_padding(ragged, bits):
    assert bits - 2 < describe(quantize(ragged, bits=bits))[0] <= bits


def test_a_budget_that_is_too_small_is_refused_with_one_that_works(ragged):
    with pytest.raises(InputError, match="at least") as refusal:
        quantize(ragged, bits=1)
    smallest = float(re.search(r"at least ([\d.]+)", str(refusal.value))[1])
    assert smallest - 0.001 < describe(quantize(ragged, bits=smallest))[0] <= smallest


def test_ragged_matrices_keep_their_output(ragged):
    result = quantize(ragged, mode="bipolar8")
    for pair in zip(blocks(ragged), blocks(result), strict=True):
        assert squared_error(*pair) < 1e-4


def test_matmuls_of_one_input_share_a_transform_and_keep_their_bias(graph):
    result = quantize(graph, bits=4.5)
    transforms = {}
    for op in result.body.find(Matmul):
        transform = op.projection.transform
        assert transform.rotate and transform.act_bits == 8
        assert transforms.setdefault(op.inputs[0], transform).agrees_with(transform)
    assert len(transforms) == 8
    np.testing.assert_equal([p.bias for p in blocks(result)], [p.bias for p in blocks(graph)])


@pytest.mark.parametrize(("writer", "reader"), [("up_proj", "down_proj"), ("v_proj", "o_proj")])
def test_smoothing_undoes_a_rescaling_that_the_float_model_cannot_see(graph, writer, reader):
    def rescale(name, weights):
        if writer in name:
            return weights * np.where(np.arange(len(weights)) % 8, 1, 10)[:, None]
        if reader in name:
            return weights / np.where(np.arange(weights.shape[1]) % 8, 1, 10)
        return weights

    skewed = with_weights(graph, rescale)
    for before, after in zip(blocks(skewed), blocks(quantize(skewed, bits=4.5)), strict=True):
        if reader in before.name:
            weights = before.matrix.to_float()[:, ::8]
            error = effective_weights(after, before.columns)[:, ::8] - weights
            assert np.square(error).sum() < 0.02 * np.square(weights).sum()


def test_the_head_and_the_embedding(graph, ragged):
    (table,) = quantize(ragged, "ragged", mode="binary").vocabulary_projections()
    assert table.matrix.modes_used[0].name == "bipolar8"
    assert table.transform.agrees_with(InputTransform(rotate=True))
    assert squared_error(ragged.vocabulary_projections()[0], table) < 1e-4
    narrow = quantize(graph, bits=3, head_bits=4).vocabulary_projections()
    assert [p.matrix.modes_used[0].name for p in narrow] == ["bipolar4", "bipolar4"]
    stored = quantize(graph, bits=3, head_bits=16).vocabulary_projections()
    assert stored == graph.vocabulary_projections()


@pytest.mark.parametrize("mode", ["binary", "ternary"])
@pytest.mark.parametrize("by_budget", [False, True])
def test_binary_and_ternary_weights_stay_exact_and_unrotated(ragged, mode, by_budget):
    def low_bit(name, weights):
        values = np.sign(weights) * (1 if mode == "binary" else np.abs(weights) > 0.1)
        return values * np.linspace(0, 0.3, len(weights), dtype=np.float16)[:, None]

    native = with_weights(ragged, low_bit)
    result = quantize(native, bits=8) if by_budget else quantize(native, mode=mode)
    assert describe(result)[1] == {mode: 1.0}
    for before, after in zip(blocks(native), blocks(result), strict=True):
        assert after.transform.agrees_with(InputTransform())
        np.testing.assert_array_equal(after.matrix.to_float(), before.matrix.to_float())


@pytest.mark.filterwarnings("error")
def test_dead_rows_columns_and_matrices_stay_finite(graph):
    def deaden(name, weights):
        weights = weights * ("layers.0" not in name or "down" in name)
        weights[:5], weights[:, :5] = 0, 0
        return weights

    dead = with_weights(graph, deaden)
    for before, after in zip(blocks(dead), blocks(quantize(dead, mode="bipolar6")), strict=True):
        weights = effective_weights(after, before.columns)
        assert np.isfinite(weights).all()
        np.testing.assert_array_equal(weights.any(1), before.matrix.to_float().any(1))


@pytest.mark.parametrize("tensor", ["layers.1.self_attn.k_proj", "lm_head"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_weights_that_cannot_be_stored_are_refused_by_name(graph, cache, tensor, value):
    def spoil(name, weights):
        weights = weights.copy()
        weights[-1, -1] = value if tensor in name else 0
        return weights

    with pytest.raises(ModelError, match=tensor):
        quantize(with_weights(graph, spoil), bits=4.5)
    assert not cache.exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4, "mode": "binary"},
        {"bits": float("nan")},
        {"bits": "4"},
        {"bits": -1},
        {"mode": "bipolar9"},
        {"bits": 4, "head_bits": 12},
    ],
    ids=str,
)
def test_bad_settings_are_refused(graph, settings):
    with pytest.raises(InputError):
        quantize(graph, **settings)


def progress_of(graph, fingerprint="weights", **settings):
    calls = []
    result = quantize(graph, fingerprint, report=lambda *call: calls.append(call), **settings)
    return calls, [effective_weights(p, inputs) for p, inputs in result.block_projections()]


def test_the_cache_serves_only_the_same_weights_settings_and_method(graph, monkeypatch):
    calls, first = progress_of(graph, bits=2.5)
    assert calls == sorted(calls) and calls[0][0] == 0 and calls[-1][0] == calls[-1][1]
    np.testing.assert_equal(progress_of(graph, bits=2.5), ([], first))
    assert not blocks(quantize(graph, bits=2.5))[0].matrix.words.flags.writeable  # mapped
    assert progress_of(graph, "others", bits=2.5)[0]
    assert progress_of(graph, bits=2.3)[0]
    assert progress_of(graph, bits=2.5, head_bits=6)[0]
    monkeypatch.setattr(rtn, "METHOD_VERSION", rtn.METHOD_VERSION + 1)
    assert progress_of(graph, bits=2.5)[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-90000] + bytes([data[-90000] ^ 1]) + data[-89999:],
        lambda data: data.replace(b'group\\": 32', b'group\\": 64', 1),
    ],
)
def test_a_damaged_cache_is_rebuilt(graph, cache, damage):
    first = progress_of(graph, bits=4.5)
    (path,) = cache.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_equal(progress_of(graph, bits=4.5), first)
    assert progress_of(graph, bits=4.5)[0] == []


def test_an_unwritable_cache_is_not_fatal(graph, cache, caplog):
    cache.touch()
    assert describe(quantize(graph, bits=4.5))[0] == 4.5
    assert "VKQ_CACHE" in caplog.text
