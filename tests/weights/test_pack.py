"""The weight format on the host."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkq
from matrices import VALUES, random_values


def test_bits_lie_where_the_format_says():
    values = np.full((33, 256), -7)
    values[2, 128 + 37] = 5  # code 6: planes 1 and 2
    words = vkq.pack(values, "bipolar", bits=3).words.reshape(2, 2, 3, 32, 4)
    assert np.argwhere(words).tolist() == [[0, 1, 1, 2, 1], [0, 1, 2, 2, 1]]
    assert words[0, 1, 1, 2, 1] == 1 << 8 * (5 % 4) + 5 // 4


def test_ternary_is_a_sign_and_a_mask():
    sign, mask = vkq.pack([[1, 0, -1, 0] + [0] * 60], "ternary").words.reshape(2, 32, 2)[:, 0, 0]
    assert (sign, mask) == (0x00000001, 0x00010001)


@given(
    st.sampled_from([*VALUES, "auto"]), st.integers(1, 70), st.integers(1, 400), st.integers(0, 9)
)
def test_values_survive_packing_and_slicing(mode, rows, columns, seed):
    values = random_values(np.random.default_rng(seed), mode, (rows, columns))
    packed = vkq.pack(values, mode)
    np.testing.assert_array_equal(packed.values(), values)
    top, left = (rows - 1) // 32 * 32, (columns - 1) // 128 * 128
    corner = packed.row_slice(top, rows).column_slice(left, columns)
    np.testing.assert_array_equal(corner.values(), values[top:, left:])


def test_auto_gives_each_block_its_narrowest_mode():
    rng = np.random.default_rng(0)
    names = ["binary", "ternary", "quaternary", "bipolar2", "bipolar5", "bipolar8"]
    packed = vkq.pack(np.hstack([random_values(rng, name, (20, 128)) for name in names]))
    assert [mode.name for mode in packed.modes_used] == names
    assert packed.nbytes == (1 + 2 + 2 + 2 + 5 + 8) * 32 * 16 + 6


@pytest.mark.parametrize(
    "values, mode, keywords, complaint",
    [
        ([[1, 0]], "binary", {}, r"value 0 at \[0, 1\] is outside mode binary"),
        ([[1], [2]], "ternary", {}, r"value 2 at \[1, 0\]"),
        ([[-1]], "quaternary", {}, "value -1 .*0, 1, 2, 3"),
        ([[9]], "bipolar", {"bits": 3}, "value 9 .* -7 to 7"),
        ([[1, 4]], "auto", {}, "value 4 .* fits no mode"),
        ([[65537]], "binary", {}, "value 65537"),
        ([[0.5]], "auto", {}, "0.5 .* not an integer"),
        ([[np.nan]], "auto", {}, "nan"),
        ([[1]], "bipolar", {}, "bits from 1 to 8"),
        ([[1]], "binary", {"bits": 2}, "bits="),
        ([[1]], "trinary", {}, "unknown mode"),
        ([1, 1], "binary", {}, "shape"),
        ([[1], [1, 1]], "binary", {}, "rectangular"),
        ([["1"]], "binary", {}, "integers or floats"),
        ([[1, 1]], "binary", {"scales": [1, 2, 3]}, "do not fit"),
        ([[1, 1]], "binary", {"scales": np.inf}, "finite"),
    ],
)
def test_bad_values_are_named(values, mode, keywords, complaint):
    with pytest.raises(vkq.Error, match=complaint):
        vkq.pack(values, mode, **keywords)
