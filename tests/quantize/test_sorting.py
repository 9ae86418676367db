"""High effort sorts each MLP's hidden units, which must not change what the model computes."""

import numpy as np
import pytest
import safetensors.numpy

from environment import ON_GPU
from quantizing import (
    IDS,
    facts,
    files_of,
    graph_of,
    matrices_of,
    median_error,
    quantize,
    quick_on_numpy,
)
from strict_torch import as_on_a_gpu
from tiny_models import ARCHITECTURES, EVERY_KIND, write_kind
from vkq.quantize.basis import float_weights
from vkq.quantize.calibrate import learning, planning
from vkq.quantize.calibrate.blocks import advanced, embed
from vkq.quantize.calibrate.device import Device
from vkq.quantize.calibrate.sorting import sort_statistics, sortable, with_sorted_units
from vkq.quantize.calibrate.statistics import collect_statistics
from vkq.weights.packed import BLOCK_ROWS

GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
HIGH = "--effort", "high"
# These have biases or a norm among the units, or no MLP but their experts.
UNSORTED = {"gpt2", "bitnet", "gpt_oss", "mixtral", "granitemoe", "qwen3_moe"}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("VKQ_CALIBRATION_DEVICE", "cuda" if ON_GPU else "cpu")
    with quick_on_numpy():
        yield


@pytest.fixture
def no_learning(monkeypatch):
    monkeypatch.setattr(learning, "learn_layer", lambda device, layer, fitted, *rest: fitted)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_kind(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def groups_of(graph):
    return [group for layer in graph.layers for group in layer.input_groups]


def hidden_states(graph):
    stream = embed(graph, np.array([IDS]))
    for layer, carried in zip(graph.layers, graph.carried[1:], strict=True):
        stream = advanced(Device(), layer, stream, carried)
    return stream[0][graph.hidden]


def edited(folder, change):
    source = write_kind(folder, "llama")
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    return source


def stored_cosine(first, second, name):
    a, b = (float_weights(*matrices_of(model)[name]) for model in (first, second))
    return (a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_sorted_units_compute_the_same_and_are_saved(tmp_path, out, no_learning, kind):
    source = write_kind(tmp_path / "float", kind, dtype="bfloat16")
    graph, random = graph_of(source), np.random.default_rng(0)
    every = sortable(graph, groups_of(graph))
    assert bool(every) == (kind not in UNSORTED)
    if every:
        orders = {units.writers: random.permutation(units.reader.input_width) for units in every}
        expected, found = hidden_states(graph), hidden_states(with_sorted_units(graph, orders))
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < 1e-4
        assert 7.8 < quantize(source, out, "--bits", 8, *HIGH)["bits_per_weight"] <= 8
        assert median_error(source, out) < (0.06 if kind in ARCHITECTURES else 0.15)
        assert stored_cosine(source, out, every[0].writers[0].projection.name) < 0.2


def test_units_with_biases_stay_in_place(tmp_path):
    graph = graph_of(write_kind(tmp_path, "llama", mlp_bias=True))
    assert not sortable(graph, groups_of(graph))


def test_sorted_statistics_are_those_of_the_sorted_model(llama):
    def statistics(graph):
        chunks = np.array([IDS, IDS])
        return collect_statistics(Device(), graph, chunks, groups_of(graph), 0, lambda *_: None)

    graph = graph_of(llama)
    found = list(sort_statistics(Device(), statistics(graph), sortable(graph, groups_of(graph))))
    orders = {seen.group: order for seen, order in found if order is not None}
    assert len(orders) == 2
    for (seen, _), again in zip(found, statistics(with_sorted_units(graph, orders)), strict=True):
        pairs = zip(
            (seen.hessian, *seen.weights, *seen.importances),
            (again.hessian, *again.weights, *again.importances),
            strict=True,
        )
        assert all(np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b) for a, b in pairs)


def test_sorting_gains_where_units_differ(tmp_path, out, no_learning, monkeypatch):
    def quieten(tensors):
        for name in (name for name in tensors if "down_proj" in name):
            tensors[name] *= np.resize(np.float32([3, 0.1, 0.1]), tensors[name].shape[1])

    source = edited(tmp_path / "float", quieten)
    with as_on_a_gpu():
        quantize(source, out, "--bits", 4, *HIGH)
    monkeypatch.setattr(planning, "sortable", lambda graph, wanted: [])
    quantize(source, tmp_path / "unsorted", "--bits", 4, *HIGH)
    assert median_error(source, out) < 0.9 * median_error(source, tmp_path / "unsorted")


def test_sorting_breaks_up_no_exact_block(tmp_path, out, no_learning):
    def binarize(tensors):
        tensors[GATE][:BLOCK_ROWS] = np.sign(tensors[GATE][:BLOCK_ROWS]) / 8

    source = edited(tmp_path / "float", binarize)
    quantize(source, out, "--bits", 5, *HIGH)
    before, after = (float_weights(*matrices_of(model)[GATE]) for model in (source, out))
    assert np.array_equal(after[:BLOCK_ROWS], before[:BLOCK_ROWS])


@pytest.mark.parametrize("options", [("--bits", 6), ("--mode", "bipolar6", *HIGH)])
def test_normal_effort_and_one_mode_do_not_sort(llama, out, no_learning, options):
    quantize(llama, out, *options)
    assert stored_cosine(llama, out, UP) > 0.99


def test_a_seed_repeats_the_order_with_or_without_the_cache(llama, tmp_path, monkeypatch):
    for name, cache in ("first", "a"), ("cached", "a"), ("afresh", "b"):
        monkeypatch.setenv("VKQ_CACHE", str(tmp_path / cache))
        quantize(llama, tmp_path / name, "--bits", 4, *HIGH)
        assert files_of(tmp_path / name) == files_of(tmp_path / "first")


def test_compare_undoes_the_sorting_but_matches_no_strangers(llama, tmp_path, out, no_learning):
    def cosines(first, second):
        tensors = facts("compare", first, second)["tensors"]
        return [tensor["cosine"] for tensor in tensors if tensor["name"] in (GATE, UP, DOWN)]

    quantize(llama, out, "--bits", 6, *HIGH)
    assert min(cosines(llama, out) + cosines(out, llama)) > 0.99
    stranger = write_kind(tmp_path / "stranger", "llama", seed=1)
    assert max(cosines(llama, stranger)) < 0.05


def test_compare_undoes_the_sorting_of_a_pruned_model(tmp_path, out, no_learning):
    model = write_kind(tmp_path / "pruned", "llama")
    tensors = safetensors.numpy.load_file(path := model / "model.safetensors")
    pruned = np.random.default_rng(0).random(len(tensors[GATE])) < 0.35
    tensors[GATE][pruned] = tensors[UP][pruned] = tensors[DOWN][:, pruned] = 0
    safetensors.numpy.save_file(tensors, path)
    quantize(model, out, "--bits", 6, *HIGH)
    for pair in (model, out), (out, model):
        found = facts("compare", *pair)["tensors"]
        assert min(one["cosine"] for one in found if one["name"] in (GATE, UP, DOWN)) > 0.98
