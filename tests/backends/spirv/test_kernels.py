"""Matrix products on every tier, against plain NumPy."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import vkq
from matrices import VALUES, random_values, relative_error
from vkq.backends.vulkan import VulkanBackend, find_device
from vkq.weights.dense import DenseMatrix
from vkq.weights.layout import format_of
from vkq.weights.modes import bipolar, mode_named
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8, InputTransform

DECODE_AND_PREFILL = pytest.mark.parametrize("tokens", [1, 137])
# The numbers of tokens that reach each of a tier's kernels.
TOKENS = {"portable": (1, 137), "dot": (1, 137, 3), "matrix": (5, 137)}


def on_every_kernel(cases):
    return [(tier, tokens, case) for tier in TOKENS for tokens in TOKENS[tier] for case in cases]


def on_every_tier(cases, tiers=tuple(TOKENS)):
    """A tier's kernels share the code that reads a format, so they take the cases in turn."""
    return [
        (tier, tokens, case)
        for tier in tiers
        for case, tokens in zip(cases, itertools.cycle(TOKENS[tier][:2]))
    ]


def assert_exact(backend, x, grid, values, mode):
    got = backend.multiply(x.astype(np.int8), grid, vkq.pack(values, mode))
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, x.astype(np.int64) @ values.T)


@pytest.mark.parametrize(
    "tier, tokens, mode",
    [
        *on_every_kernel(["binary", "ternary", "bipolar4", "bipolar8", "auto"]),
        *on_every_tier(["quaternary", *(f"bipolar{n}" for n in (1, 2, 3, 5, 6, 7))]),
    ],
)
def test_every_mode_is_exact(open_vulkan, tier, tokens, mode):
    """Every kernel meets each width of field that codes are unpacked to."""
    rng = np.random.default_rng(1)
    values = random_values(rng, mode, (70, 379))
    assert_exact(open_vulkan(tier), rng.integers(-128, 128, (tokens, 379)), INT8, values, mode)


@pytest.mark.parametrize(
    "grid, tokens",
    [
        *itertools.product(["ternary", "quaternary", *(f"bipolar{n}" for n in range(1, 8))], [1]),
        *itertools.product(["ternary", "bipolar1", "bipolar7"], [137]),
    ],
)
def test_every_activation_width_meets_every_mode(open_vulkan, grid, tokens):
    """Only the popcount kernels are specialized by the activations' grid."""
    rng = np.random.default_rng(2)
    values = np.vstack([random_values(rng, mode, (32, 45)) for mode in VALUES])
    x = random_values(rng, grid, (tokens, 45))
    assert_exact(open_vulkan("portable"), x, mode_named(grid), values, "auto")


@pytest.mark.parametrize(
    "tokens, rows, columns",
    [(1, 1, 1), (9, 1, 1), (2, 33, 31), (37, 33, 200), (8, 5, 1100), (530, 130, 64)],
)
def test_awkward_shapes_are_exact(vulkan, tokens, rows, columns):
    rng = np.random.default_rng(3)
    values = random_values(rng, "bipolar3", (rows, columns))
    x = random_values(rng, "bipolar2", (tokens, columns))
    assert_exact(vulkan, x, bipolar(2), values, "bipolar3")


def test_more_rows_than_one_dispatch_holds(open_vulkan):
    backend, rng = open_vulkan("portable"), np.random.default_rng(4)
    values = random_values(rng, "binary", (16 * backend.capabilities.groups + 70, 3))
    assert_exact(backend, rng.integers(-128, 128, (1, 3)), INT8, values, "binary")


@DECODE_AND_PREFILL
def test_more_than_one_binding_holds(tokens):
    physical, rng = find_device(), np.random.default_rng(5)
    backend = VulkanBackend(physical, replace(physical.capabilities, binding_bytes=64 << 10))
    values = random_values(rng, "auto", (1000, 256))
    assert_exact(backend, rng.integers(-128, 128, (tokens, 256)), INT8, values, "auto")
    values = random_values(rng, "binary", (20000, 8))  # here one row of the result is too large
    assert_exact(backend, rng.integers(-128, 128, (2, 8)), INT8, values, "binary")
    backend.close()


def test_sums_near_the_limit_of_int32(vulkan):
    columns = 65_700  # also wider than one dispatch takes
    values = np.full((2, columns), 255) * [[1], [-1]]
    for tokens in (9, 129) if "matrix" in vulkan.capabilities.tiers else (9,):
        assert_exact(vulkan, np.full((tokens, columns), -128), INT8, values, "bipolar8")


@pytest.mark.parametrize("x_mode", ["bipolar8", "ternary", "auto"])
def test_packed_activations_through_the_public_call(x_mode):
    rng = np.random.default_rng(6)
    x, values = random_values(rng, x_mode, (40, 200)), random_values(rng, "auto", (64, 200))
    got = vkq.matmul(vkq.pack(x, x_mode), vkq.pack(values), backend="vulkan")
    np.testing.assert_array_equal(got, x @ values.T)


def scaled_matrix(rng, mode, shape, group, dtype, offsets=False, center=0.0):
    """A packed matrix, and its weights worked out apart from it."""
    values = random_values(rng, mode, shape)
    scales = rng.uniform(-1, 1, (shape[0], -(-shape[1] // (group or shape[1])))).astype(dtype)
    shifts = rng.normal(size=scales.shape).astype(dtype) if offsets else None
    matrix = replace(vkq.pack(values, mode, scales=scales), offsets=shifts, center=center)
    column_group = np.arange(shape[1]) // (group or shape[1])
    weights = scales[:, column_group].astype(np.float64) * (values - center)
    return matrix, weights + (shifts[:, column_group] if offsets else 0)


SCALED = [
    ("binary", 128, np.float16, False, 0.0),
    ("ternary", 0, np.float32, False, 0.0),
    ("quaternary", 16, np.float16, True, 0.0),
    ("quaternary", 64, np.float16, False, 1.5),
    ("quaternary", 128, np.float16, False, 2.0),
    ("quaternary", 128, np.float16, False, 1.0),
    ("bipolar4", 32, np.float16, False, 1.0),
    ("bipolar3", 64, np.float16, False, -1.0),
    ("bipolar8", 32, np.float16, False, 1.0),
    ("bipolar8", 0, np.float16, True, 0.0),
    ("auto", 32, np.float32, True, 1.0),
]


@pytest.mark.parametrize(
    "tier, tokens, case",
    [
        *on_every_tier(SCALED, ["portable"]),
        *on_every_tier(SCALED[1:] + SCALED[:1], ["dot"]),
        # These two scale their sums in ways of their own.
        *itertools.product(["matrix"], TOKENS["matrix"], SCALED),
    ],
    ids=str,
)
def test_scales_and_offsets(open_vulkan, tier, tokens, case):
    vulkan, rng, (mode, group, *table) = open_vulkan(tier), np.random.default_rng(7), case
    matrix, weights = scaled_matrix(rng, mode, (70, 330), group, *table)
    x = rng.integers(-127, 128, (tokens, 330))
    x[:, ::32] = 127  # every group then has the scale 1, and quantizing loses nothing
    got = vulkan.project(x.astype(np.float32), Projection("w", matrix, InputTransform()))
    in_halves = vulkan.capabilities.is_gpu and tokens > 8 and group in (16, 32)
    assert relative_error(got, x @ weights.T) < (1e-3 if in_halves else 1e-5)


def test_zero_points_take_the_place_of_the_center(open_vulkan):
    rng = np.random.default_rng(7)
    matrix, _ = scaled_matrix(rng, "quaternary", (32, 128), 64, np.float16, center=1.5)
    matrix = replace(matrix, centers=rng.integers(0, 4, (32, 2), np.int16))
    x = np.full((1, 128), 127, np.float32)
    got = open_vulkan("dot").project(x, Projection("w", matrix, InputTransform()))
    assert relative_error(got, x @ matrix.to_float().T) < 1e-5


@pytest.mark.parametrize("tokens", TOKENS["matrix"])
@pytest.mark.parametrize("center", [0.0, 1.0])
def test_bipolar_blocks_of_every_width_in_one_matrix(open_vulkan, center, tokens):
    """As calibration makes them. The matrix tier shifts each block's codes by its own width."""
    backend, rng = open_vulkan("matrix"), np.random.default_rng(11)
    values = np.vstack([random_values(rng, f"bipolar{n}", (32, 256)) for n in range(2, 8)])
    scales = rng.uniform(-1, 1, (len(values), 2)).astype(np.float16)
    matrix = replace(vkq.pack(values, "auto", scales=scales), center=center)
    assert len(matrix.modes_used) == 6 and format_of(matrix).all_bipolar
    x = rng.integers(-127, 128, (tokens, 256))
    x[:, ::64] = 127
    got = backend.project(x.astype(np.float32), Projection("w", matrix, InputTransform()))
    wanted = x @ (scales.repeat(128, 1).astype(np.float64) * (values - center)).T
    assert relative_error(got[:, :32], wanted[:, :32]) < 1e-5  # or the wide rows would hide these
    assert relative_error(got, wanted) < 1e-5


@pytest.mark.parametrize("tier, tokens, case", on_every_tier(SCALED, ["portable"]), ids=str)
def test_float_activations(open_vulkan, tier, tokens, case):
    rng, (mode, *table) = np.random.default_rng(8), case
    matrix, weights = scaled_matrix(rng, mode, (70, 330), *table)
    x = rng.normal(size=(tokens, 330)).astype(np.float32)
    got = open_vulkan(tier).project(x, Projection("w", matrix, InputTransform(16)))
    assert relative_error(got, x @ weights.T) < 1e-5


@DECODE_AND_PREFILL
@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
def test_sixteen_bit_weights(open_vulkan, stored, tokens):
    rng = np.random.default_rng(9)
    weights = (rng.integers(-128, 128, (50, 77)) / 64).astype(np.float32)  # exact in all three
    data = (
        (weights.view(np.uint32) >> 16).astype(np.uint16)
        if stored == "bfloat16"
        else weights.astype(stored)
    )
    x, bias = (
        rng.normal(size=(tokens, 77)).astype(np.float32),
        rng.normal(size=50).astype(np.float32),
    )
    got = open_vulkan("portable").project(x, Projection("w", DenseMatrix(data), bias=bias))
    assert relative_error(got, x @ weights.T + bias) < 1e-5


@pytest.mark.parametrize("tier", ["portable", "dot"])
@pytest.mark.parametrize(
    "inputs, columns, settings",
    [
        (256, 256, {"rotate": True}),
        (150, 192, {"rotate": True, "smoothing": True, "permutation": True}),
        (300, 300, {"token_scale": True}),
        (2300, 2304, {"token_scale": True, "rotate": True, "smoothing": True}),
        (256, 256, {"token_scale": True, "rotate": True, "act_bits": 3}),
        (100, 100, {"act_bits": 1}),
        (100, 128, {"act_bits": 4, "rotate": True}),
        (200, 200, {"act_bits": 7, "permutation": True}),
        (192, 192, {"act_bits": 16, "rotate": True, "smoothing": True}),
    ],
)
def test_input_transforms_match_the_reference(open_vulkan, tier, inputs, columns, settings):
    rng = np.random.default_rng(10)
    vectors = {
        "smoothing": rng.uniform(-2, 2, inputs).astype(np.float32),
        "permutation": rng.permutation(inputs),
    }
    transform = InputTransform(**{key: vectors.get(key, value) for key, value in settings.items()})
    matrix, weights = scaled_matrix(rng, "bipolar3", (40, columns), 64, np.float16)
    x = rng.normal(size=(2, inputs)).astype(np.float32)
    got = open_vulkan(tier).project(x, Projection("w", matrix, transform))
    assert relative_error(got, transform.apply(x, columns, matrix.width) @ weights.T) < 1e-3


def test_large_sums_and_zero_rows_stay_finite(vulkan):
    x = np.zeros((130, 1024), np.float32)
    x[0] = 100
    projection = Projection("w", vkq.pack(np.ones((3, 1024), int), "binary"), InputTransform())
    for count in 2, 10, 130:
        wanted = x[:count].sum(1, keepdims=True).repeat(3, 1)
        np.testing.assert_allclose(vulkan.project(x[:count], projection), wanted, rtol=1e-6)
