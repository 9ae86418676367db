import gguf
import numpy as np
import pytest

from gguf_blocks import EXACT, FLOATS, Stored, encode, lay_out
from gguf_files import tensors_of, write_gguf
from vkq.checkpoints.gguf import matrices
from vkq.checkpoints.gguf.matrices import read_vector
from vkq.errors import ModelError
from vkq.weights import deferred
from vkq.weights.projection import converted

AFTER = encode(np.arange(5), "F32")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def read_matrix(tensor, paired_head=0):
    return converted(matrices.read_matrix(tensor, paired_head))


@pytest.fixture
def stored_as(tmp_path, monkeypatch):
    """The tensor in a file, with another after it. Matrices are converted in several runs."""
    monkeypatch.setattr(deferred, "_WEIGHTS_AT_ONCE", 1)

    def write(stored):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        tensors = tensors_of(write_gguf(path, {}, {"w": stored, "after": AFTER}))
        np.testing.assert_array_equal(read_vector(tensors["after"]), AFTER.weights)
        return tensors["w"]

    return write


@pytest.mark.parametrize("kind", EXACT)
def test_each_type_keeps_its_weights_bit_for_bit(stored_as, kind):
    stored = encode(normal(70, 512), kind)
    matrix = matrices.read_matrix(stored_as(stored))
    np.testing.assert_array_equal(matrix.to_float(), stored.weights)
    modes, bits = [mode.name for mode in matrix.modes_used], matrix.row_slice(0, 64).nbytes / 4096
    assert (*modes, bits) == EXACT[kind]
    assert bits <= 1.05 * 8 * stored.data.size / stored.weights.size or "TQ1" in kind


@pytest.mark.parametrize("kind", FLOATS)
def test_floats_stay_in_the_mapped_file(stored_as, kind):
    stored = encode(normal(7, 33), kind)
    tensor = stored_as(stored)
    np.testing.assert_array_equal(read_matrix(tensor).to_float(), stored.weights)
    assert np.shares_memory(read_matrix(tensor).data, tensor.data)


@pytest.mark.parametrize("kind", [*FLOATS, "Q8_0"])
def test_vectors(stored_as, kind):
    stored = encode(normal(96), kind)
    np.testing.assert_array_equal(read_vector(stored_as(stored)), stored.weights)


@pytest.mark.parametrize(("kind", "shape"), [("Q4_0", (5, 96)), ("Q2_0", (33, 192))])
def test_rows_need_not_be_whole_blocks_of_planes(stored_as, kind, shape):
    stored = encode(normal(*shape), kind)
    np.testing.assert_array_equal(read_matrix(stored_as(stored)).to_float(), stored.weights)


@pytest.mark.parametrize("shape", [(4, 128), (128, 77), (64, 5460)])
def test_i2_s_blocks_may_cross_rows(stored_as, shape):
    stored = encode(normal(*shape), "I2_S")
    np.testing.assert_array_equal(read_matrix(stored_as(stored)).to_float(), stored.weights)


def test_a_hand_written_i2_s_block(stored_as):
    data = np.frombuffer(b"\x59" + b"\x55" * 31 + np.float32(1).tobytes() + bytes(28), np.uint8)
    weights = read_matrix(stored_as(Stored(36, data, np.zeros((1, 128))))).to_float()
    np.testing.assert_array_equal(weights[0], np.arange(128) == 64)


def test_a_fourth_code_makes_a_ternary_type_quaternary(stored_as):
    values = np.rint(normal(70, 256)).clip(-1, 1)
    values[69, 200] = 2  # in the last run of rows
    cases = [lay_out(values, 0.25, kind) for kind in ("Q2_0", "Q2_0/128", "I2_S")]
    tq2_0 = encode(normal(70, 256), "TQ2_0")
    tq2_0.data[-3] = 0xFF
    cases.append(tq2_0._replace(weights=gguf.dequantize(tq2_0.data.reshape(70, -1), 35)))
    for stored in cases:
        matrix = read_matrix(stored_as(stored))
        np.testing.assert_array_equal(matrix.to_float(), stored.weights)
        assert ([mode.name for mode in matrix.modes_used], matrix.center) == (["quaternary"], 1)


def test_tables_are_as_small_as_exactness_allows(stored_as):
    one_scale = read_matrix(stored_as(encode(np.sign(normal(32, 512)) / 8, "TQ2_0")))
    assert (one_scale.scales.shape, one_scale.scales.dtype) == ((32, 1), np.float16)
    tiny = encode(normal(32, 64) * 1e-4, "Q4_0")  # half of a subnormal scale is no f16
    matrix = read_matrix(stored_as(tiny))
    assert matrix.scales.dtype == np.float32
    np.testing.assert_array_equal(matrix.to_float(), tiny.weights)


@pytest.mark.parametrize("kind", ["F16", "Q4_1", "Q6_K", "I2_S"])
def test_paired_rows_are_parted(stored_as, kind):
    stored = encode(normal(5 * 24, 256), kind)
    order = [24 * head + row for head in range(5) for row in (*range(0, 24, 2), *range(1, 24, 2))]
    matrix = read_matrix(stored_as(stored), paired_head=24)
    np.testing.assert_array_equal(matrix.to_float(), stored.weights[order])


@pytest.mark.parametrize(
    ("kind", "at"), [("Q4_0", 0), ("Q4_1", 2), ("Q4_K", 2), ("IQ4_NL", 0), ("I2_S", -30)]
)
@pytest.mark.parametrize("bad", [b"\xff\x7f", b"\xff\xff"])
def test_scales_that_are_not_numbers_are_refused(stored_as, kind, at, bad):
    stored = encode(normal(4, 256), kind)
    stored.data[at : at + 2] = list(bad)
    with pytest.raises(ModelError, match="tensor w holds NaN"):
        read_matrix(stored_as(stored))
