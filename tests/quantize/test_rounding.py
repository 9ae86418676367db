import numpy as np
import pytest

from vkq.quantize.rounding import round_groups
from vkq.weights.modes import mode_named


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("name", ["ternary", "quaternary", "bipolar3", "bipolar4", "bipolar5"])
def test_the_search_comes_close_to_an_exhaustive_one(name, size):
    mode = mode_named(name)
    top = (mode.levels - 1) / 2
    groups = np.random.default_rng(0).standard_t(8, (64, size)).astype(np.float32)
    codes, scales = round_groups(groups, mode)
    found = np.square((codes - top) * mode.step * scales[:, None] - groups).sum()

    spacings = np.linspace(0.1, 1.3, 400)[:, None, None] * np.abs(groups).max(1)[:, None] / top
    nearest = (np.rint(groups / spacings + top).clip(0, 2 * top) - top) * spacings
    least = np.square(nearest - groups).sum(2).min(0).sum()
    assert 0.99 * least < found < 1.025 * least
