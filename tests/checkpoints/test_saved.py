"""Format version 1, which every later vkq must open. Never write data/saved-v1 again.

It is a random two-layer Llama of width 80 from `tiny_models`, with some binary and ternary blocks,
after `vkq quantize --bits 4.5`.
"""

import json
import mmap
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import vkq
from environment import DATA
from vkq.checkpoints import packed_tensors, saved
from vkq.checkpoints.safetensors.tensor_file import map_tensors
from vkq.errors import ModelError
from vkq.models import build_graph, open_checkpoint

FIXTURE = DATA / "saved-v1"
FILES = sorted(path.name for path in FIXTURE.iterdir())
IDS = list(range(5, 290, 12))
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "model")


def logits_of(folder, **settings):
    with vkq.load(folder, backend="numpy", **settings) as model:
        return model.logits(IDS)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config, config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config, indent=7))


def test_version_1_gives_the_logits_that_it_always_gave():
    expected = np.load(FIXTURE.with_name("saved-v1-logits.npy"))
    assert np.abs(logits_of(FIXTURE, act_bits=16) - expected).max() < 0.02
    with vkq.load(FIXTURE, backend="numpy") as model:
        assert model.encode([{"role": "user", "content": "the sky"}])[0] == 1
        assert 4.4 < model.bits_per_weight <= 4.5


def test_a_newer_version_is_refused(folder):
    edit_config(folder, lambda config, settings: settings.update(format_version=3))
    with pytest.raises(ModelError, match="config.json has format version 3.*upgrade"):
        logits_of(folder)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["changed", "cut", "missing"])
def test_damage_is_refused_by_name(folder, name, damage):
    data = bytearray((folder / name).read_bytes())
    (folder / name).unlink()
    if damage == "changed":  # a digit stays a digit, so JSON stays JSON
        data[
            max(data.rfind(b"2"), data.rfind(b"3")) if name != "config.json" else data.find(b"2")
        ] ^= 1
    if damage != "missing":
        (folder / name).write_bytes(data[:-9] if damage == "cut" else data)
    with pytest.raises(ModelError, match=name):
        logits_of(folder)


def test_a_config_can_be_laid_out_anew_and_edited_as_the_error_says(folder):
    edit_config(folder, lambda config, settings: None)
    logits_of(folder)
    edit_config(folder, lambda config, settings: config.update(max_position_embeddings=99))
    with pytest.raises(ModelError, match='remove its line from "checksums"'):
        logits_of(folder)
    edit_config(folder, lambda config, settings: settings["checksums"].pop("config.json"))
    assert build_graph(open_checkpoint(folder)).max_context == 99


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("words", lambda array: array[:-1]),
        ("modes", lambda array: array + 20),
        ("scales", lambda array: array[1:]),
    ],
)
def test_parts_that_disagree_are_refused_despite_their_checksum(
    tmp_path, monkeypatch, part, change
):
    source, encode = open_checkpoint(FIXTURE), packed_tensors.encode
    graph = build_graph(source)

    def wrongly(projections):
        index, arrays = encode(projections)
        return index, arrays | {f"{UP}.{part}": change(arrays[f"{UP}.{part}"])}

    monkeypatch.setattr(packed_tensors, "encode", wrongly)
    every = [*graph.vocabulary_projections(), *(p for p, _ in graph.block_projections())]
    saved.write_saved(tmp_path, source, every, {})
    with pytest.raises(ModelError, match=f"{UP}: invalid {part}"):
        logits_of(tmp_path)


def test_the_safetensors_package_reads_it():
    assert safetensors.numpy.load_file(FIXTURE / "model.safetensors")[f"{UP}.words"].dtype == "u4"


def test_tensors_are_found_where_mapping_a_file_rewinds_it(monkeypatch):
    """As it does on Windows."""
    real = mmap.mmap

    def rewinding(descriptor, *arguments, **settings):
        os.lseek(descriptor, 0, os.SEEK_SET)
        return real(descriptor, *arguments, **settings)

    monkeypatch.setattr(mmap, "mmap", rewinding)
    tensors, _ = map_tensors(FIXTURE / "model.safetensors")
    for name, array in safetensors.numpy.load_file(FIXTURE / "model.safetensors").items():
        np.testing.assert_array_equal(tensors[name].array(), array)
