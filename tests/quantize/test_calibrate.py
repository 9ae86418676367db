"""`vkq quantize`, `vkq compare` and `vkq inspect --plot`, on the NumPy backend."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from transformers import AutoTokenizer

import vkq
from environment import ROOT
from gguf_files import bpe_metadata, convert
from matrices import mean_kl
from quantizing import (
    command,
    facts,
    files_of,
    graph_of,
    logits_of,
    matrices_of,
    median_error,
    quantize,
    quick_on_numpy,
    refusal,
)
from tiny_formats import CASES, write_case
from tiny_models import ARCHITECTURES, EVERY_KIND, write_kind, write_llama
from vkq.backends import open_backend
from vkq.graph.passes.fuse import fuse
from vkq.models import open_checkpoint
from vkq.quantize.basis import float_weights
from vkq.quantize.calibrate import job, layers, stages, text
from vkq.quantize.calibrate.output import Output
from vkq.quantize.options import QuantizeOptions
from vkq.tools.plots.mode_map import mode_maps
from vkq.weights.modes import BINARY, TERNARY

PROSE = (ROOT / "LICENSE").read_text()
CHAT = [{"role": "user", "content": "why is the sky blue?"}]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True, scope="module")
def _quick_and_on_numpy():
    with quick_on_numpy():
        yield


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(" ".join(PROSE.split()))
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    quantize(llama, folder, "--bits", 4)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "modèle à moi"


def edited(source, folder, change):
    shutil.copytree(source, folder)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_every_architecture_is_saved_opened_and_fused(tmp_path, out, kind):
    source = write_kind(tmp_path / "float", kind, dtype="bfloat16")
    assert 7.8 < quantize(source, out, "--bits", 8)["bits_per_weight"] <= 8
    assert median_error(source, out) < (0.06 if kind in ARCHITECTURES else 0.15)
    if kind in ARCHITECTURES:
        expected = logits_of(source)
        assert np.linalg.norm(logits_of(out) - expected) < 0.06 * np.linalg.norm(expected)
    assert len(fuse(graph_of(out)).body.ops) == len(fuse(graph_of(source)).body.ops)


@pytest.mark.parametrize("bits", [1.2, 2.06, 5.5])
def test_the_budget_covers_every_stored_byte(llama, out, bits):
    reported = quantize(llama, out, "--bits", bits)["bits_per_weight"]
    assert bits - 0.06 < reported <= bits
    assert reported == facts("inspect", out)["bits_per_weight"]
    stored = sum(
        array.nbytes
        for name, array in safetensors.numpy.load_file(out / "model.safetensors").items()
        if "_proj" in name and not (name.endswith(".modes") and np.ptp(array) == 0)
    )
    assert reported == 8 * stored / sum(p.rows * n for p, n in matrices_of(llama).values())


def test_widths_that_fill_no_block(tmp_path, out):
    odd = {"hidden_size": 80, "intermediate_size": 203, "head_dim": 24, "mlp_bias": True}
    source = write_llama(tmp_path / "float", tokenizer=False, **odd)
    assert quantize(source, out, "--bits", 10)["bits_per_weight"] <= 10
    assert mean_kl(logits_of(source), logits_of(out)) < 0.01
    assert min(tensor["cosine"] for tensor in facts("compare", source, out)["tensors"]) > 0.99


def test_selection_beats_one_mode_which_beats_round_to_nearest(llama, tmp_path, prose):
    def divergence(model, **settings):
        with vkq.load(llama) as original, vkq.load(model, **settings) as quantized:
            ids = original.encode(prose.read_text())[-256:]  # not calibrated on
            return mean_kl(original.logits(ids), quantized.logits(ids))

    one, mixed = tmp_path / "one", tmp_path / "mixed"
    uniform = quantize(llama, one, "--mode", "bipolar3", "--calibration", prose)
    chosen = quantize(llama, mixed, "--bits", uniform["bits_per_weight"], "--calibration", prose)
    assert uniform["modes"] == {"bipolar3": 1} and len(chosen["modes"]) > 1
    assert divergence(mixed) < divergence(one) < divergence(llama, mode="bipolar3")


@pytest.mark.parametrize("mode", ["binary", "ternary", "quaternary"])
def test_a_named_mode(llama, out, mode):
    assert quantize(llama, out, "--mode", mode)["modes"] == {mode: 1}
    first = facts("compare", llama, out)["tensors"][1]  # no earlier error is made up for in it
    assert first["cosine"] > {"binary": 0.68, "ternary": 0.8, "quaternary": 0.88}[mode]


@pytest.mark.parametrize("act_bits", [2, 4, 16])
def test_activation_bits_are_saved(llama, out, act_bits):
    quantize(llama, out, "--bits", 4, "--act-bits", act_bits)
    assert {p.transform.act_bits for p, _ in matrices_of(out).values()} == {act_bits}
    assert graph_of(out).vocabulary_projections()[-1].transform.act_bits == max(8, act_bits)


@pytest.mark.parametrize("scale", [0.125, 0.1])  # float16 holds only the first
def test_exact_blocks_get_their_mode_and_lose_nothing(llama, tmp_path, out, scale):
    def plant(tensors):
        weights = tensors[UP]
        weights[:32] = np.sign(weights[:32]) * scale
        weights[64:96] = np.sign(weights[64:96]) * (np.abs(weights[64:96]) > 0.05) * scale

    source = edited(llama, tmp_path / "float", plant)
    assert quantize(source, out, "--bits", 4.5)["bits_per_weight"] <= 4.5
    before, after = (matrices_of(model)[UP] for model in (source, out))
    assert after[0].matrix.modes[[0, 2], 0].tolist() == [BINARY.id, TERNARY.id]
    for rows in (slice(32), slice(64, 96)):
        assert np.array_equal(float_weights(*after)[rows], float_weights(*before)[rows])


def test_a_ternary_model_keeps_its_weights_and_narrows_its_binary_blocks(llama, tmp_path, out):
    def make_ternary(tensors):
        for name, weights in tensors.items():
            if "_proj" in name:
                kept = (np.abs(weights) > 0.05) | (np.arange(len(weights)) < 32)[:, None]
                tensors[name] = np.sign(weights) * kept / np.float32(8)

    source = edited(llama, tmp_path / "float", make_ternary)
    result = quantize(source, out, "--bits", 2, "--head-bits", 16)
    assert set(result["modes"]) == {"ternary", "binary"}
    assert np.array_equal(logits_of(out), logits_of(source))


@pytest.mark.parametrize("name", [name for name, (_, convert) in CASES.items() if convert])
def test_low_bit_formats_that_fit_are_saved_unchanged(tmp_path, out, name):
    source, _ = write_case(tmp_path, name)
    quantize(source, out, "--bits", 12, "--head-bits", 16)
    assert np.array_equal(logits_of(out), logits_of(source))


def test_a_gguf_file_becomes_a_folder_with_its_tokenizer(llama, tmp_path, out):
    converted = convert(llama, "Q8_0")
    converted.metadata |= bpe_metadata(AutoTokenizer.from_pretrained(llama), "gpt-2")
    converted.metadata |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}
    source = converted.write(tmp_path / "model.gguf")
    assert "already quantized" in command("quantize", source, "-o", out, "--bits", 7).stderr
    assert mean_kl(logits_of(source), logits_of(out)) < 0.01
    ours, theirs = (open_checkpoint(model).tokenizer for model in (out, source))
    assert (ours.bos_id, ours.stop_ids) == (0, theirs.stop_ids)
    assert ours.encode("the sky, café") == theirs.encode("the sky, café")


def test_a_budget_counts_k_types_as_they_would_be_saved(tmp_path, out):
    """Q4_K has 4.625 bits on a device, but 6 with a float scale and offset for each group."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    folder = write_llama(tmp_path / "wide", tokenizer=False, **sizes)
    source = convert(folder, "Q4_K").write(tmp_path / "model.gguf")
    command("quantize", source, "-o", out, "--bits", 5)
    assert facts("inspect", out)["bits_per_weight"] <= 5


def test_the_saved_model_chats_as_its_original_would(llama, saved):
    with vkq.load(llama) as original, vkq.load(saved) as model:
        assert model.encode(CHAT) == original.encode(CHAT)
    assert open_checkpoint(saved).tokenizer.stop_ids == {2}
    assert facts("run", saved, "sky", "--max-tokens", 3, "--seed", 1)["bits_per_weight"] <= 4
    assert AutoTokenizer.from_pretrained(saved).chat_template


def test_round_to_nearest_can_round_a_saved_model_again(saved):
    assert mean_kl(logits_of(saved), logits_of(saved, mode="bipolar8")) < 0.005


def test_a_seed_repeats_with_or_without_the_cache(llama, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "cache"))
    for name, seed in ("fresh", 0), ("cached", 0), ("other", 1):
        quantize(llama, tmp_path / name, "--bits", 4, "--seed", seed)
        assert (files_of(tmp_path / name) == files_of(saved)) == (seed == 0)


def test_sampled_text_is_the_models_own_after_varied_openings(llama, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK", 192)
    monkeypatch.setattr(text, "_BATCH", 7)
    tokenizer, numpy = open_checkpoint(llama).tokenizer, open_backend("numpy")
    chunks = text.sample(graph_of(llama), numpy, tokenizer, 14 * 192, 0, lambda *_: None).chunks
    assert chunks.shape == (14, 192) and len({tuple(chunk[:64]) for chunk in chunks}) == 14
    chats = [tokenizer.spell(chunk).startswith("<|im_start|>user") for chunk in chunks[:7]]
    assert sum(chats) == 2
    with vkq.load(llama) as model:
        logits = np.concatenate([model.logits(chunk)[-33:-1] for chunk in chunks])
    assert (logits[np.arange(len(logits)), chunks[:, -32:].ravel()] - logits.mean(1)).mean() > 1


@pytest.mark.parametrize("damage", [None, "streams", "layer-0"])
def test_an_interrupted_run_resumes(llama, saved, out, monkeypatch, damage):
    calls, fit_layer = [], layers.fit_layer

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 2:  # the second of two layers
            raise KeyboardInterrupt
        return fit_layer(*arguments)

    monkeypatch.setattr(layers, "fit_layer", interrupted_once)
    command("quantize", llama, "-o", out, "--bits", 4, status=130)
    assert not out.exists()
    if damage:
        (path,) = out.parent.glob(f"*/*/{damage}.safetensors")
        path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    quantize(llama, out, "--bits", 4)
    assert len(calls) == 2 + (2 if damage else 1)
    assert files_of(out) == files_of(saved)
    assert list(out.parent.iterdir()) == [out]


def test_an_earlier_output_survives_a_failure_and_keeps_the_users_files(
    llama, saved, out, monkeypatch
):
    shutil.copytree(saved, out)
    (out / "README.md").write_text("mine")

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("vkq.checkpoints.saved.write_tensors", full_disk)
        assert "No space left" in refusal(llama, out, "--bits", 3)
    assert np.array_equal(logits_of(out), logits_of(saved))
    quantize(llama, out, "--bits", 3)
    assert facts("inspect", out)["bits_per_weight"] <= 3
    assert set(files_of(out)) == {*files_of(saved), "README.md"}


def test_weights_that_the_user_put_in_are_kept_but_damaged_ones_are_replaced(llama, saved, out):
    weights = shutil.copytree(saved, out) / "model.safetensors"
    safetensors.numpy.save_file({"mine": np.ones(4)}, weights)
    assert "model.safetensors is not as vkq wrote it" in refusal(llama, out, "--bits", 4)
    assert "mine" in safetensors.numpy.load_file(weights)
    weights.write_bytes((saved / weights.name).read_bytes()[:-100])
    quantize(llama, out, "--bits", 4)
    assert files_of(out) == files_of(saved)


def test_only_files_that_vkq_wrote_are_replaced_or_deleted(llama, saved, out, tmp_path, caplog):
    shutil.copytree(saved, out)
    mine = {"chat_template.jinja": b"{{ messages[0].content }}", "special_tokens_map.json": b"{}"}
    mine["generation_config.json"] = b'{"temperature": 0.1}'
    for name, data in mine.items():
        (out / name).write_bytes(data)
    before = files_of(out)
    assert "generation_config.json is not as vkq wrote it" in refusal(llama, out, "--bits", 3)
    assert files_of(out) == before

    # A model with no tokenizer replaces none of them, and leaves the old tokenizer no use.
    quantize(write_llama(tmp_path / "bare", tokenizer=False, num_hidden_layers=1), out, "--bits", 3)
    assert files_of(out).keys() == {*mine, "config.json", "model.safetensors"}
    assert files_of(out).items() >= mine.items()
    assert "keeps your chat_template.jinja" in caplog.text


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_run_into_one_folder_is_refused(llama, saved, out, monkeypatch, exists):
    refusals = []

    def with_a_rival(function):
        def call(*arguments):
            with pytest.raises(vkq.Error, match="another run") as refused:
                job.quantize_model(llama, out, QuantizeOptions(bits=6), open_backend("numpy"))
            refusals.append(refused)
            return function(*arguments)

        return call

    if exists:  # as a new disk is
        (out / "lost+found").mkdir(parents=True)
    # Before the model is there, and after.
    for module, stage in (stages, "quantize_layers"), (job, "divergence"):
        monkeypatch.setattr(module, stage, with_a_rival(getattr(module, stage)))
    quantize(llama, out, "--bits", 4)
    if exists:
        (out / "lost+found").rmdir()
    assert len(refusals) == 2 and files_of(out) == files_of(saved)
    assert list(out.parent.iterdir()) == [out]


def test_a_run_stopped_as_it_moved_its_files_in_is_completed(saved, out):
    draft = shutil.copytree(saved, out / ".vkq-partial" / "model")
    (draft.parent / "written-by-vkq").touch()
    (draft / "tokenizer.json").rename(out / "tokenizer.json")
    output = Output(out)
    with output.reserved(files_of(saved)):
        output.end()
    assert files_of(out) == files_of(saved)


def test_a_source_that_changes_meanwhile_is_named_and_nothing_is_saved(
    llama, tmp_path, out, monkeypatch
):
    source, fit_layer = shutil.copytree(llama, tmp_path / "source"), layers.fit_layer

    def fit_and_cut(*arguments):
        fitted = fit_layer(*arguments)
        os.truncate(source / "model.safetensors", 0)
        return fitted

    monkeypatch.setattr(layers, "fit_layer", fit_and_cut)
    assert "model.safetensors changed while" in refusal(source, out, "--bits", 4)
    assert not out.exists()


@pytest.mark.parametrize("name", ["x.gguf", "x.GGUF", "x.safetensors"])
def test_a_files_name_does_not_become_a_folder(llama, tmp_path, name):
    assert f"use -o {tmp_path / 'x'}\n" in refusal(llama, tmp_path / name, "--bits", 4)
    assert not any(tmp_path.iterdir())


def test_other_folders_are_never_written(llama, saved, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder in (tmp_path, llama):
        before = files_of(folder)
        assert "choose another folder" in refusal(saved, folder, "--bits", 3)
        assert files_of(folder) == before
    assert "choose another folder" in refusal(llama, tmp_path / "notes.txt", "--bits", 3)
    assert "the model itself" in refusal(saved, saved, "--bits", 3)
    assert "cannot write" in refusal(llama, tmp_path / "notes.txt" / "model", "--bits", 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "give a budget"),
        (("--bits", 4, "--mode", "binary"), "not both"),
        (("--bits", "nan"), "finite"),
        (("--format", "sq", "--effort", "high"), "does not learn SQ"),
        (("--bits", 4, "--seed", -1), "seed"),
        (("--bits", 4, "--act-bits", 9), "activation bits"),
        (("--bits", 4, "--calibration", "-"), "only 0 tokens"),
    ],
)
def test_bad_options_leave_nothing_behind(llama, out, options, message):
    assert message in refusal(llama, out, *options)
    assert not any(out.parent.iterdir())


def test_the_smallest_budget_is_named_and_works_and_is_called_unusable(llama, tmp_path, out):
    def sharpen(tensors):  # a model that is sure of its predictions has more to lose
        tensors["lm_head.weight"] *= 3

    source = edited(llama, tmp_path / "float", sharpen)
    least = float(refusal(source, out, "--bits", 1).split("at least ")[1].split()[0])
    result = command("quantize", source, "-o", out, "--bits", least, "--json")
    assert "unusable" in result.stderr and not json.loads(result.stdout)["usable"]
    assert least - 0.001 < json.loads(result.stdout)["bits_per_weight"] <= least
    assert "Warning" not in command("quantize", source, "-o", out, "--bits", 7).stderr


def test_a_long_text_gives_its_most_varied_chunks_in_order(llama):
    dull, (a, b, c) = np.tile([1, 2], 32), np.arange(3, 3 + 3 * 64).reshape(3, 64)
    ids = np.concatenate([dull, dull, b, b, dull, a // 2 * 2, c, dull]).tolist()
    tokenizer = SimpleNamespace(encode=lambda _: ids, bos_id=None)
    chunks = text.from_string("", tokenizer, graph_of(llama), 3 * 64).chunks
    np.testing.assert_array_equal(chunks, [b, a // 2 * 2, c])


def test_a_short_text_works_with_a_warning(llama, tmp_path, out):
    (tmp_path / "short.txt").write_text("the sky is blue, and so is the sea. " * 6)
    options = "--bits", 6, "--calibration", tmp_path / "short.txt"
    assert "has only" in command("quantize", llama, "-o", out, *options).stderr
    assert mean_kl(logits_of(llama), logits_of(out)) < 0.1


def test_dead_and_damaged_weights(llama, tmp_path, out):
    def kill(tensors):
        tensors[UP][:] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][:, :7] = 0

    source = edited(llama, tmp_path / "dead", kill)
    assert quantize(source, out, "--bits", 7)["kl_divergence"] < 0.01
    source = edited(llama, tmp_path / "nan", lambda tensors: tensors[UP].put(5, np.nan))
    assert f"{UP} holds NaN" in refusal(source, out, "--bits", 7)


def test_compare_measures_what_it_says(llama, tmp_path, prose):
    other = edited(llama, tmp_path / "other", lambda tensors: tensors[UP][:96].__imul__(-1))
    found = facts("compare", llama, other, "--text", prose, "--chunks", 1, "--context", 64)
    a, b = (float_weights(*matrices_of(model)[UP]) for model in (llama, other))
    (changed,) = (tensor for tensor in found["tensors"] if tensor["largest_difference"])
    assert changed == {
        "name": UP,
        "cosine": pytest.approx((a * b).sum() / (a * a).sum(), abs=1e-5),
        "relative_l2": pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), rel=1e-4),
        "largest_difference": pytest.approx(2 * np.abs(a[:96]).max()),
    }
    with vkq.load(llama) as first, vkq.load(other) as second:
        ids = first.encode(prose.read_text())[:64]
        p, q = (model.logits(ids)[32:-1] for model in (first, second))
    assert found["kl_divergence"] == pytest.approx(mean_kl(p, q), rel=1e-3)
    assert found["top1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).mean())
    scored = facts("perplexity", other, prose, "--chunks", 1, "--context", 64)
    assert found["perplexity_b"] == pytest.approx(scored["perplexity"], rel=1e-4)
    assert "Top-1" in command("compare", llama, other, "--text", prose, "--chunks", 1).stdout
    assert "add --text" in command("compare", llama, other, "--chunks", 1, status=1).stderr


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"intermediate_size": 64}])
def test_compare_refuses_different_models(llama, tmp_path, change):
    other = write_llama(tmp_path, tokenizer=False, **change)
    assert "two versions of one model" in command("compare", llama, other, status=1).stderr


def test_inspect_draws_the_modes(llama, saved, tmp_path):
    modes = matrices_of(saved)[UP][0].matrix.modes
    assert np.array_equal(mode_maps(graph_of(saved))["mlp.up_proj"][:, 2:3], modes)
    for model in (llama, saved):
        command("inspect", model, "--plot", tmp_path / "modes.png")
        assert (tmp_path / "modes.png").read_bytes().startswith(b"\x89PNG")
    assert ".png" in command("inspect", saved, "--plot", tmp_path / "modes.txt", status=1).stderr
