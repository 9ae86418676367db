"""GGUF's block types on the kernels, at their own size. The `gguf` package gives the weights.

Compiling takes about a second a kernel, so without a GPU each kernel meets only the types that take
their own way through it.
"""

import threading
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from environment import ON_GPU
from every_format import norm, rotary
from gguf_blocks import EXACT, encode
from gguf_files import tensors_of, write_gguf
from matrices import relative_error
from running import NUMPY, logits_in_steps
from vkq import pack
from vkq.backends.base import CacheShape
from vkq.backends.cuda import tuned
from vkq.backends.cuda.halves import HalfTiles
from vkq.backends.spirv.launches import candidates
from vkq.backends.spirv.tiles import default_configs
from vkq.backends.vulkan import VulkanBackend, find_device
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.dispatch import repack
from vkq.errors import ModelError
from vkq.graph.builder import Builder
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

ROWS, ROPE_STORE = 70, 4
SMALL_GROUPS = [kind for kind in EXACT if not kind.startswith(("Q1", "Q2_0", "P", "T", "I2"))]


@pytest.fixture
def layer(tmp_path):
    """A projection that is read from a file, and its weights."""

    def make(kind, columns=512, rows=ROWS, paired_head=0, damage=None, seed=0):
        stored = encode(np.random.default_rng(seed).normal(0, 0.05, (rows, columns)), kind)
        if damage is not None:
            stored.data[damage : damage + 2] = 0xFF
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        matrix = read_matrix(tensors_of(write_gguf(path, {}, {"w": stored}))["w"], paired_head)
        return Projection("w", matrix, InputTransform()), stored.weights

    return make


@pytest.fixture(params=["vulkan", "cuda"])
def backend(request, open_vulkan):
    return open_vulkan("portable") if request.param == "vulkan" else request.getfixturevalue("cuda")


def table_graph(table):
    g = Builder()
    x = g.embed(table, table.columns)
    for _ in g.layers(1):
        x = x * -1.0
    return g.graph(x * -1.0, 512)


def rows_on(backend, table):
    ids = range(table.rows)
    sizes = [len(ids[start : start + 32]) for start in ids[::32]]
    return logits_in_steps(backend, table_graph(table), ids, sizes)


def cases(kinds_by_kernel):
    return [
        (kernel, tokens, kind)
        for (kernel, tokens), kinds in kinds_by_kernel.items()
        for kind in (SMALL_GROUPS if ON_GPU else kinds)
    ]


def assert_product(backend, projection, weights, tokens, rounds=True):
    x = np.random.default_rng(1).normal(size=(tokens, projection.columns)).astype(np.float32)
    x[:, 40] *= 30  # one scale for 128 columns would cost its neighbours their precision
    wanted = x
    if rounds:
        groups = x.reshape(tokens, -1, 32)
        scales = np.abs(groups).max(2, keepdims=True) / 127
        wanted = (np.rint(groups / scales) * scales).reshape(x.shape)
    assert relative_error(backend.project(x, projection), wanted @ weights.T) < 1e-3


@pytest.mark.parametrize("kind", EXACT)
def test_each_type_is_repacked_and_decoded_to_its_weights(backend, layer, kind):
    table, weights = layer(kind, rows=64 + 32)
    np.testing.assert_allclose(
        rows_on(backend, table), weights, rtol=1e-6, atol=1e-7 * weights.max()
    )


@pytest.mark.parametrize(("kind", "columns"), [("Q5_1", 160), ("MXFP4", 64), ("Q2_K", 512)])
def test_paired_rows_and_partial_blocks_are_repacked_in_runs(
    backend, layer, monkeypatch, kind, columns
):
    monkeypatch.setattr(repack, "_rows_at_once", lambda whole: 64)
    table, weights = layer(kind, columns, rows=8 * 20, paired_head=20)
    order = [20 * head + row for head in range(8) for row in (*range(0, 20, 2), *range(1, 20, 2))]
    np.testing.assert_allclose(rows_on(backend, table), weights[order], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "size", "lowest", "end"), [("NVFP4", 36, 0, 128), ("MXFP4", 17, 2, 250)]
)
def test_every_scale_of_one_byte(backend, tmp_path, kind, size, lowest, end):
    stored = encode(np.random.default_rng(0).normal(size=(ROWS, 512)), kind)
    blocks = stored.data.reshape(-1, size)
    blocks[:, 0] = np.resize(np.arange(lowest, end), len(blocks))
    wanted = gguf.dequantize(blocks.reshape(ROWS, -1), stored.type_id)
    matrix = read_matrix(tensors_of(write_gguf(tmp_path / "w.gguf", {}, {"w": stored}))["w"])
    np.testing.assert_array_equal(matrix.to_float(), wanted)
    normal = np.abs(wanted) > 1e-35  # a device may flush what is smaller
    np.testing.assert_allclose(
        rows_on(backend, Projection("w", matrix))[normal], wanted[normal], rtol=1e-6
    )


@pytest.mark.parametrize(("kind", "at"), [("Q4_0", 18 * 700), ("Q4_K", 144 * 139 + 2)])
def test_the_device_finds_a_scale_that_is_no_number(backend, layer, kind, at):
    with pytest.raises(ModelError, match="tensor w holds NaN"):
        backend.load(table_graph(layer(kind, damage=at)[0]), CacheShape(1, 64, 1))


@pytest.mark.parametrize(
    ("kernel", "tokens", "kind"),
    cases(
        {
            ("decode_popcount", 1): ["Q3_K", "MXFP4", "IQ3_XXS"],
            ("prefill_popcount", 9): ["Q2_K"],
            ("decode_fused", 1): ["Q4_K", "IQ4_XS", "IQ2_XS", "IQ1_S"],
            ("decode_dot", 3): ["IQ3_S"],
            ("prefill_dot", 9): ["IQ2_XXS"],
            ("decode_matrix", 9): ["Q2_K", "IQ4_NL"],
            ("prefill_matrix", 40): ["Q5_K"],
            ("prefill_half", 40): ["Q4_0", "Q2_K", "Q6_K", "IQ2_XXS", "IQ1_M"],
        }
    ),
)
def test_vulkan_kernels(open_vulkan, layer, monkeypatch, kernel, tokens, kind):
    def choose(problem, caps):
        named = [c for c in default_configs(problem, caps) if c.pipeline == kernel]
        return named[0] if named else pytest.skip("prefill_half serves groups of 16")

    backend = open_vulkan("matrix")
    monkeypatch.setattr(backend, "choose", choose)
    assert_product(backend, *layer(kind), tokens, rounds=kernel != "prefill_half")


@pytest.mark.parametrize(("setting", "columns"), [(("BUFFERS", 2), 64), (("PAIRS", 96), 160)])
def test_prefill_half_with_other_tiles(open_vulkan, layer, monkeypatch, setting, columns):
    def choose(problem, caps):
        halves = (c for c in candidates(problem, caps) if c.pipeline == "prefill_half")
        return next(c for c in halves if setting in c.settings)

    backend = open_vulkan("matrix")
    monkeypatch.setattr(backend, "choose", choose)
    assert_product(backend, *layer("Q5_1", columns, rows=230), 40, rounds=False)


def test_packed_weights_past_the_range_of_f16_stay_finite(open_vulkan, monkeypatch):
    def choose(problem, caps):
        return min(default_configs(problem, caps), key=lambda c: c.pipeline != "prefill_half")

    backend = open_vulkan("matrix")
    monkeypatch.setattr(backend, "choose", choose)
    for scale in 255, 256:
        matrix = pack(np.full((32, 64), 255), "bipolar8", scales=np.full((32, 2), scale, "f2"))
        got = backend.project(np.ones((40, 64), "f4"), Projection("w", matrix, InputTransform()))
        np.testing.assert_allclose(got, 64 * 255 * scale, rtol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "tokens", "kind"),
    cases(
        {
            ("decode", 1): ["Q4_K", "IQ4_XS", "IQ2_XS"],
            ("decode", 3): ["Q3_K"],
            ("decode_matrix", 4): ["Q4_K", "IQ4_XS", "IQ2_XS"],
            ("decode_matrix", 7): ["Q6_K"],
            ("decode_half", 9): ["Q4_K", "IQ2_XXS"],
            ("decode_half", 16): ["Q6_K"],
            ("prefill", 40): ["Q2_K", "MXFP4", "IQ3_S"],
            ("prefill_half", 70): ["Q2_K", "Q8_0", "IQ2_XXS"],
        }
    ),
)
def test_cuda_kernels(request, layer, kernel, tokens, kind):
    def choose(problem, gpu):
        named = [c for c in tuned.default_configs(problem, gpu) if c.pipeline == kernel]
        return tuned.plan_of(named[0], problem, gpu)

    cuda = request.getfixturevalue("hopper" if kernel == "prefill_half" else "cuda")
    cuda.choose = choose
    assert_product(cuda, *layer(kind), tokens, rounds=not kernel.endswith("half"))


@pytest.mark.parametrize("tiles", [HalfTiles(128, 8, 1), HalfTiles(128, 4, 2)])
def test_cuda_prefill_half_with_wide_tiles_and_a_partial_block(hopper, layer, tiles):
    hopper.choose = lambda problem, gpu: tiles
    assert_product(hopper, *layer("Q4_1", 4 * 128 + 96), 130, rounds=False)


def test_q_k_and_v_of_two_types_share_a_wave(backend, layer):
    g, kinds = Builder(), [("Q4_K", 128), ("Q4_K", 64), ("Q6_K", 64)]
    x = g.embed(layer("Q8_0", 256)[0], 256) * 20.0
    for _ in g.layers(1):
        q, k, v = (x.matmul(layer(kind, 256, n, seed=i)[0]) for i, (kind, n) in enumerate(kinds))
        x = x + q.attend(k, v, 32).matmul(layer("Q8_0", 128, 256)[0])
    graph = g.graph(x * -1.0, 64)
    got, wanted = (logits_in_steps(b, graph, range(3), [1, 1, 1]) for b in (backend, NUMPY))
    assert relative_error(got, wanted) < 2e-3
    with closing(backend.load(graph, CacheShape(1, 64, 1))) as runner:
        waves = runner.waves("decode", 1)
    assert max(sum(t.constants.get("EPILOGUE") == ROPE_STORE for t in wave) for wave in waves) == 2


@pytest.mark.parametrize("device", ["vulkan", "cuda"])
def test_two_types_meet_head_norms_a_bias_an_8_bit_cache_and_shards(
    request, layer, monkeypatch, device
):
    """Queries and keys are cut from one tensor, as Phi's are. Each shard has the vector table."""
    rng, g, angles = np.random.default_rng(0), Builder(), rotary(16)
    whole, values = layer("IQ3_XXS", 256, 256 + 64)[0], layer("Q6_K", 256, 64)[0]
    bias = rng.normal(size=whole.rows).astype(np.float32)
    parts = [
        replace(whole, matrix=whole.matrix.row_slice(top, end), bias=bias[top:end])
        for top, end in [(0, 256), (256, 320)]
    ]
    x = g.embed(layer("Q8_0", 256)[0], 256)
    for _ in g.layers(1):
        q, k = (norm(rng, x.matmul(part), 32).rope(angles, 32) for part in parts)
        x = q.attend(k, x.matmul(values), 32)
    graph, steps = g.graph(x * -1.0, 64), (range(3), [1, 1, 1], 8)
    if device == "cuda":
        got = logits_in_steps(request.getfixturevalue("cuda"), graph, *steps)
    else:
        monkeypatch.setattr(repack, "_rows_at_once", lambda whole: 64)
        caps = replace(find_device().capabilities.up_to("dot"), binding_bytes=20 << 10)
        assert whole.matrix.nbytes > caps.binding_bytes
        with closing(VulkanBackend(find_device(), caps)) as backend:
            got = logits_in_steps(backend, graph, *steps)
    assert relative_error(got, logits_in_steps(NUMPY, graph, *steps)) < 5e-3


def test_a_damaged_file_leaves_nothing_on_the_device(layer, driver, cuda, monkeypatch):
    graph, threads = table_graph(layer("Q4_0", damage=18 * 700)[0]), threading.active_count()
    taken, allocate, release = set(), cuda.gpu.allocate, cuda.gpu.release
    monkeypatch.setattr(cuda.gpu, "allocate", lambda n: taken.add(at := allocate(n)) or at)
    monkeypatch.setattr(cuda.gpu, "release", lambda at: taken.discard(at) or release(at))
    with closing(VulkanBackend(find_device())) as vulkan:
        for backend in vulkan, cuda:
            with pytest.raises(ModelError, match="holds NaN"):
                backend.load(graph, CacheShape(1, 64, 1))
        assert driver.live["Memory"] == 1  # the staging buffer, which the backend keeps
    assert not taken and not driver.leaked
    assert threading.active_count() <= threads
