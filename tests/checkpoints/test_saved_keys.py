"""The saved format's keys, as vkq writes them. Some are the names of fields in the code.

They are literals here, so that renaming a field cannot change the format unseen. Unlike the rest
of the public surface, an added key fails too: an older reader would ignore it, and compute
something else, so it needs a new format version.
"""

import json

import numpy as np
import pytest
from safetensors import safe_open

from environment import DATA
from vkq.checkpoints.saved import write_saved
from vkq.models import open_checkpoint
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.sq import SqFormat, pack_sq
from vkq.weights.transform import InputTransform

SOURCE = DATA / "saved-v1"
TABLE = np.ones((32, 1), np.float16)
PLANES = {"w.modes": "U8", "w.words": "U32"}
ENTRY = {
    "shape": [32, 64],
    "width": 64,
    "group": 0,
    "center": 0.0,
    "act_bits": 8,
    "rotate": False,
    "token_scale": False,
    "counted": False,
}


def binary(**tables):
    return PackedMatrix((32, 64), 64, np.zeros((1, 1), np.uint8), np.zeros(64, np.uint32), **tables)


def written(folder, matrix, **transform):
    """The quantization_config, the index, and the type of each tensor."""
    projection = Projection("w", matrix, InputTransform(**transform))
    write_saved(folder, open_checkpoint(SOURCE), [projection], {})
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names, index = file.keys(), json.loads(file.metadata()["matrices"])
        return settings, index, {name: file.get_slice(name).get_dtype() for name in names}


def test_the_files_and_the_config(tmp_path):
    """`vkq quantize` adds `bits_per_weight`, which tests/test_public_surface.py holds."""
    settings, _, _ = written(tmp_path, binary())
    files = {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert {path.name for path in tmp_path.iterdir()} == settings.pop("checksums").keys() == files
    assert settings == {"quant_method": "vkq", "format_version": 1}


def test_a_float_matrix_is_a_plain_tensor(tmp_path):
    assert written(tmp_path, DenseMatrix(TABLE))[1:] == ({}, {"w": "F16"})


@pytest.mark.parametrize(
    ("tables", "tensors"),
    [
        ({}, {}),
        ({"scales": TABLE, "offsets": TABLE}, {"w.scales": "F16", "w.offsets": "F16"}),
        (
            {"scales": TABLE.astype(np.float32), "centers": TABLE.astype(np.int16)},
            {"w.scales": "F32", "w.centers": "I16"},
        ),
    ],
)
def test_a_packed_matrix_and_its_tables(tmp_path, tables, tensors):
    assert written(tmp_path, binary(**tables))[1:] == ({"w": ENTRY}, PLANES | tensors)


@pytest.mark.parametrize("switch", ["rotate", "token_scale", "counted"])
def test_a_transform_in_version_1(tmp_path, switch):
    vectors = {"smoothing": np.ones(64, np.float32), "permutation": np.arange(64)}
    settings, index, tensors = written(tmp_path, binary(), act_bits=4, **vectors, **{switch: True})
    names = {"smoothing": "w.smoothing", "permutation": "w.permutation"}
    assert settings["format_version"] == 1
    assert index == {"w": ENTRY | names | {"act_bits": 4, switch: True}}
    assert tensors == PLANES | {"w.smoothing": "F32", "w.permutation": "I32"}


@pytest.mark.parametrize("key", ["wide_blocks", "wide_in_block"])
def test_activation_masks_in_version_2(tmp_path, key):
    settings, index, tensors = written(tmp_path, binary(), act_bits=4, **{key: 1})
    assert settings["format_version"] == 2
    assert (index, tensors) == ({"w": ENTRY | {"act_bits": 4, key: 1}}, PLANES)


def test_sq_weights_in_version_2(tmp_path):
    is_high = np.tile(np.arange(64) % 8 == 0, (32, 1))
    levels, ratios = np.ones((32, 64), np.int8), np.ones((32, 1), np.uint8)
    matrix = pack_sq(levels, is_high, ratios, TABLE, SqFormat(16, 2, 7, 3))
    settings, index, tensors = written(tmp_path, matrix)
    sq = {"bank": 16, "kept": 2, "high_bits": 7, "low_bits": 3}
    assert settings["format_version"] == 2
    assert index == {"w": ENTRY | {"group": 64, "sq": sq}}
    assert tensors == PLANES | {"w.scales": "F16", "w.ratios": "U8", "w.highs": "U32"}
