"""What `vkq.matmul` takes, gives and refuses, whatever the backend."""

from functools import partial

import numpy as np
import pytest

import vkq
from vkq.api import matmul as matmul_module
from vkq.errors import DeviceError
from vkq.weights import float_cache

matmul = partial(vkq.matmul, backend="numpy")
VALUES = np.random.default_rng(0).integers(-1, 2, (70, 150))
W = vkq.pack(VALUES, "ternary")
X = np.random.default_rng(1).integers(-128, 128, (5, 150))


def test_integers_give_exact_int32_in_any_shape(monkeypatch):
    monkeypatch.setattr(float_cache, "SLICE_ELEMENTS", 1)
    for x in (X, X.astype(np.int8), X.tolist(), np.asfortranarray(X), X[0], X[:0]):
        y = matmul(x, W)
        assert y.dtype == np.int32
        assert np.array_equal(y, np.asarray(x, np.int64) @ VALUES.T)


def test_packed_x_may_be_mixed_and_wider_than_int8():
    wide = 2 * X + 1
    wide[0, :2] = -255, 255
    mixed = np.concatenate([wide[:, :64], X[:, 64:] & 3], 1)
    for x in (wide, mixed, np.sign(wide)):
        assert np.array_equal(matmul(vkq.pack(x, "auto"), W), x @ VALUES.T)


def test_scales_give_float32():
    scales = np.random.default_rng(2).uniform(0.5, 2, (70, 5)).astype(np.float32)
    w, floats = vkq.pack(VALUES, scales=scales), VALUES * scales.repeat(32, 1)[:, :150]
    for x, given in [(X, X), (2 * X + 1, vkq.pack(2 * X + 1))]:
        y = matmul(given, w)
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, x @ floats.T, rtol=1e-5, atol=1e-2)


def test_floats_are_rounded_to_act_bits():
    x = np.random.default_rng(3).normal(size=(5, 150))
    exact = x @ VALUES.T
    errors = [np.linalg.norm(matmul(x, W, act_bits=b) - exact) for b in (16, 8, 4)]
    errors /= np.linalg.norm(exact)
    assert errors[0] < 1e-6 < errors[1] < 1e-2 < errors[2] < 0.2
    assert matmul(x[:0], W).dtype == np.float32


def test_overflow_is_judged_by_the_values():
    columns = 2**31 // (128 * 255) + 1
    x = np.full(columns, -128, np.int8)
    with pytest.raises(vkq.Error, match=f"{columns}.*128.*255.*{columns * 128 * 255}"):
        matmul(x, vkq.pack(np.full((1, columns), 255)))
    assert matmul(x, vkq.pack(np.full((1, columns), 253))) == [-128 * 253 * columns]


@pytest.mark.parametrize(
    ("x", "w", "settings", "message"),
    [
        (np.full(150, 200, np.uint8), W, {}, "value 200"),
        (np.full(150, np.nan), W, {}, "value nan"),
        (np.full(150, 1e300), W, {}, "not finite"),
        (X[:, :9], W, {}, r"\(5, 9\).*\(70, 150\)"),
        (X[None], W, {}, "shape"),
        ("text", W, {}, "integers or floats"),
        (vkq.pack(VALUES, scales=2.0), W, {}, "scales"),
        (X, VALUES, {}, "vkq.pack"),
        (X, W, {"act_bits": 9}, "not 9"),
        (X[:0], W, {"backend": "metal"}, "metal"),
        (X, W, {"device": []}, "device"),
    ],
)
def test_mistakes_are_named(x, w, settings, message):
    with pytest.raises(vkq.Error, match=message):
        matmul(x, w, **settings)


def test_a_backend_is_reused_until_its_device_fails(monkeypatch):
    def lose_device(*arguments):
        raise DeviceError("lost")

    matmul(X, W)
    monkeypatch.setattr(matmul_module._opened["numpy", None, None], "multiply", lose_device)
    with pytest.raises(DeviceError):
        matmul(X, W)
    assert np.array_equal(matmul(X, W), X @ VALUES.T)
