"""The parts of calibrated quantization, each against something that does not share its code."""

import numpy as np
import pytest

from vkq.quantize.allocation import allocate, min_bits
from vkq.quantize.basis import in_basis, out_of_basis
from vkq.quantize.calibrate.fitting import _agreed
from vkq.quantize.error_estimate import estimate_error
from vkq.quantize.gptq import Factor, Layout, round_matrix
from vkq.weights.modes import MODES, PLANES_BY_ID, bipolar
from vkq.weights.packed import WHOLE_ROW
from vkq.weights.transform import InputTransform

TOKENS = 4096


@pytest.fixture
def random():
    return np.random.default_rng(0)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def correlated(random, columns):
    mixing = normal(random, columns, columns) * np.geomspace(1, 0.02, columns, dtype="f4")[:, None]
    return normal(random, TOKENS, columns) @ mixing


def rounded(weights, hessian, mode, group=64, drift=None):
    grid = -(-len(weights) // 32), weights.shape[1] // 64
    layout = Layout(64, group, np.full(grid, mode.id, np.uint8), np.zeros(grid, bool))
    factor = Factor.of(hessian, TOKENS, 64)
    drift = np.zeros_like(weights) if drift is None else factor.whiten(drift)
    return round_matrix(weights, factor, drift, layout, weights.shape[1]).to_float()


@pytest.mark.parametrize("group", [64, WHOLE_ROW])
def test_gptq_lowers_the_error_of_the_output(random, group):
    weights, x = normal(random, 40, 192), correlated(random, 192)
    fed = rounded(weights, x.T @ x, bipolar(3), group)
    nearest = rounded(weights, np.eye(192, dtype="f4"), bipolar(3), group)
    assert np.square(x @ (fed - weights).T).sum() < 0.5 * np.square(x @ (nearest - weights).T).sum()


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_each_mode_comes_near_the_best_uniform_grid(random, mode):
    # Max (1960), for a Gaussian; past 32 levels, from the same integral.
    best = {2: 0.3634, 3: 0.1902, 4: 0.1188, 8: 0.03744, 16: 0.01154, 32: 0.0035}
    weights = normal(random, 64, 192)
    error = np.square(rounded(weights, np.eye(192, dtype="f4"), mode) - weights).mean()
    assert error < 1.03 * best.get(mode.levels, 0.0035 * (32 / mode.levels) ** 1.75)


def test_the_drift_moves_the_weights_to_their_target(random):
    weights, change, x = (
        normal(random, 32, 128),
        normal(random, 32, 128),
        normal(random, TOKENS, 128),
    )
    found = rounded(weights, x.T @ x, bipolar(8), drift=change @ x.T @ x)
    assert np.abs(found - weights - change).max() < 0.1


def test_only_a_correction_that_both_halves_show_is_kept(random):
    first, second = normal(random, 2, 256, 256)
    assert np.allclose(_agreed(first, first), 2 * first, atol=1e-4)
    assert np.square(_agreed(first, second)).sum() < 0.05 * np.square(first + second).sum()


def test_a_basis_keeps_the_output_and_can_be_undone(random):
    weights, x = normal(random, 8, 100), normal(random, 5, 100)
    smoothing, order = random.uniform(0.5, 2, 100).astype(np.float16), random.permutation(100)
    transform = InputTransform(16, True, smoothing=smoothing, permutation=order)
    moved = in_basis(weights, transform, 128)
    assert np.allclose(transform.apply(x, 128, 128) @ moved.T, x @ weights.T, atol=1e-4)
    assert np.allclose(out_of_basis(moved, transform, 128), weights, atol=1e-5)


def test_bits_go_to_the_rows_and_layers_that_matter(random):
    hessian, even = TOKENS * np.eye(256, dtype="f4"), np.ones(128, "f4")
    uneven = np.repeat(np.float32([1, 1, 1, 300]), 32)
    estimates = [
        estimate_error([normal(random, 128, 256)], [importance], hessian, TOKENS, 8)
        for importance in (uneven, 20 * even)
    ]
    (first,), (second,) = allocate(estimates, 4 * 2 * 128 * 256)
    planes = PLANES_BY_ID[first.modes]
    assert planes[:3].max() < PLANES_BY_ID[second.modes].min()
    assert PLANES_BY_ID[second.modes].max() < planes[3].min()
    for (layout,) in allocate(estimates, 2 * min_bits([128], 256)):
        assert (layout.group, layout.modes.max()) == (WHOLE_ROW, 0)


@pytest.mark.parametrize("group", [64, WHOLE_ROW])
def test_rows_make_up_for_one_another_where_outputs_are_read_together(random, group):
    weights, x, gradients = normal(random, 70, 128), correlated(random, 128), normal(random, 8, 70)
    modes = np.uint8([[bipolar(planes).id] * 2 for planes in (3, 4, 3)])
    layout, factor = (
        Layout(64, group, modes, np.zeros((3, 2), bool)),
        Factor.of(x.T @ x, TOKENS, 64),
    )

    def harm(fisher):
        found = round_matrix(weights, factor, 0 * weights, layout, 128, fisher).to_float()
        return np.square(gradients @ (found - weights) @ x.T).sum()

    assert harm(gradients.T @ gradients) < 0.5 * harm(None)
    assert harm(np.zeros((70, 70), np.float32)) == pytest.approx(harm(None), 0.05)
