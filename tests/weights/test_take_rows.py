"""Rows taken from a matrix in any order, on the host and as a device gets them."""

import numpy as np
import pytest

from every_format import FORMATS
from gguf_blocks import encode
from gguf_files import tensors_of, write_gguf
from matrices import relative_error
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.weights.projection import Projection

WHOLE_TILES = np.r_[64:96, 0:32]


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_of_one_mode_and_whole_tiles_of_several(name):
    rng = np.random.default_rng(0)
    layer, scattered = FORMATS[name](rng, 100), rng.permutation(100)[:45]
    for rows in WHOLE_TILES, scattered:
        taken = layer.take_rows(rows)
        if "mixed" in name and rows is scattered:
            assert taken is None
            continue
        assert np.array_equal(taken.matrix.to_float(), layer.matrix.to_float()[rows])
        assert layer.bias is None or np.array_equal(taken.bias, layer.bias[rows])


@pytest.mark.parametrize("kind", ["Q4_K", "TQ1_0"])
def test_rows_of_a_file_stay_in_it(tmp_path, open_vulkan, kind):
    rng = np.random.default_rng(0)
    stored, rows = encode(rng.normal(size=(100, 256)), kind), rng.permutation(100)[:45]
    matrix = read_matrix(tensors_of(write_gguf(tmp_path / "a.gguf", {}, {"a": stored}))["a"])
    taken, x = Projection("a", matrix).take_rows(rows), rng.normal(size=(1, 256)).astype(np.float32)
    assert taken.matrix.layout == matrix.layout
    assert np.allclose(taken.matrix.to_float(), stored.weights[rows], atol=1e-6)
    assert relative_error(open_vulkan("dot").project(x, taken), x @ stored.weights[rows].T) < 1e-3
