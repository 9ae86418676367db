"""What the conformance suite leaves out: CUDA's tiles, graphs, precisions and memory."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import vkq
from environment import ON_GPU
from every_format import CONTEXT, FORMATS, gated_model, projection
from matrices import VALUES, random_values, relative_error
from tiny_models import oracle_logits, write_model
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.backends.cuda.tasks import Program
from vkq.backends.cuda.tiles import COPIED, FUSED, IN_PLACE, DecodeTiles, PrefillTiles
from vkq.cli import main
from vkq.errors import DeviceMemoryError, InputError, ModelError
from vkq.graph.graph import Block
from vkq.tools.random_weights import SHAPES, Shape, random_model
from vkq.weights.dense import DenseMatrix
from vkq.weights.transform import INT8

SHAPE = CacheShape(1, CONTEXT, 6)
PLANS = st.one_of(
    st.builds(
        DecodeTiles,
        tokens=st.sampled_from([1, 2, 4, 8]),
        tiles=st.integers(1, 3),
        slices=st.integers(4, 5),
        depth=st.integers(1, 3),
        reading=st.sampled_from([IN_PLACE, COPIED, FUSED]),
    ),
    st.builds(
        PrefillTiles,
        tokens=st.sampled_from([32, 64]),
        tiles=st.integers(1, 3),
        slices=st.integers(1, 2),
        depth=st.integers(2, 3),
    ),
    st.builds(
        PrefillTiles,
        tokens=st.sampled_from([64, 128]),
        tiles=st.just(4),
        slices=st.integers(1, 2),
        warpgroups=st.just(True),
    ),
)


def test_integer_products_are_exact_with_any_tiles(cuda):
    sizes = st.tuples(st.integers(1, 70), st.integers(1, 130), st.integers(1, 1200))

    @settings(max_examples=12)
    @given(PLANS, st.sampled_from([*VALUES, "auto"]), sizes)
    def check(plan, mode, shape):
        (tokens, rows, columns), rng = shape, np.random.default_rng(shape)
        x, w = rng.integers(-128, 128, (tokens, columns)), random_values(rng, mode, (rows, columns))
        if isinstance(plan, PrefillTiles) and ON_GPU and cuda.gpu.architecture != 90:
            plan = replace(plan, warpgroups=False)
        cuda.choose = lambda problem, device: plan
        got = cuda.multiply(x.astype(np.int8), INT8, vkq.pack(w, mode))
        np.testing.assert_array_equal(got, x @ w.T)

    check()


@pytest.mark.parametrize("form", ["BitNet", "groups of 16", "GPTQ", "SQ, static masks"])
def test_warpgroups_give_what_warps_give(cuda, form):
    if ON_GPU and cuda.gpu.architecture != 90:
        pytest.skip("only Hopper has warpgroup instructions")
    rng, make, got = np.random.default_rng(0), FORMATS[form], []
    layer, x = make(rng, 150), rng.normal(size=(140, make.keywords["inputs"])).astype(np.float32)
    for plan in PrefillTiles(32, 1, 1), PrefillTiles(128, 4, 1, warpgroups=True):
        cuda.choose = lambda problem, device, plan=plan: plan
        got.append(cuda.project(x, layer))
    assert relative_error(*got) < 1e-6


def test_layers_side_by_side_are_branches_of_the_graph(cuda):
    widest = {}
    for order in "overlap", "serial":
        with closing(cuda.load(gated_model(), SHAPE, order)) as runner:
            widest[order] = max(map(len, Program(runner.waves("decode", 1)).edges))
    assert widest == {"overlap": 2, "serial": 1}


def test_a_sequence_that_overflows_leaves_the_others_alone(cuda):
    graph = random_model(Shape(1, 64, 64, 2, 1, 40), None, None, 64)
    (embed,) = graph.embedding.ops
    table = embed.table.matrix.data.copy()
    table[39] = np.nan
    embed = replace(embed, table=replace(embed.table, matrix=DenseMatrix(table)))
    graph = replace(graph, embedding=Block((embed,)))
    rows, pages = np.arange(24, dtype=np.int32), np.array([[0], [1]], np.int32)
    with closing(cuda.load(graph, CacheShape(2, 64, 2))) as runner:
        runner.forward(Step(rows + 39 * (rows == 0), rows // 12, rows % 12, pages))
        ((spoiled, sound),) = runner.generate([11, 23], [Sampling()] * 2, 1)
        assert spoiled == -1 and sound >= 0
        runner.forward(Step(rows[1:2], rows[:1], rows[:1], pages))  # over a page full of NaN
        assert np.isfinite(runner.logits([0])).all()


def test_dense_layers_keep_what_their_precision_holds(cuda):
    rng = np.random.default_rng(0)
    layer, x = projection(rng, 75, 90, "float32"), rng.normal(0, 1e6, (3, 90)).astype(np.float32)
    wanted = open_backend("numpy").project(x, layer)
    assert 1e-5 < relative_error(cuda.project(x, layer), wanted) < 1e-3  # though x overflows f16
    assert relative_error(cuda.project(x, replace(layer, precision="fp32")), wanted) < 1e-6
    layer.matrix.data[3, 4] = 1e5
    with pytest.raises(ModelError, match="--precision layer=tf32"):
        cuda.project(x, layer)


def test_precision_is_set_by_layer(cuda_by_name, tmp_path):
    folder, ids = write_model(tmp_path, "gpt2", num_hidden_layers=1), list(range(5, 100, 8))
    logits = {}
    for setting in "fp32", "fp32, h.0.mlp.c_fc=fp16", "c_fc=fp16,fp32":
        with vkq.load(folder, backend="cuda", precision=setting) as model:
            logits[setting] = model.logits(ids)
    full, lowered, overridden = logits.values()
    assert relative_error(full, oracle_logits(folder, ids)) < 1e-3  # the cache is f16
    assert 1e-5 < relative_error(lowered, full) < 1e-3
    np.testing.assert_array_equal(overridden, full)

    for options, complaint in [
        ({"precision": "bf16"}, "fp32, tf32 or fp16"),
        ({"precision": 32}, "fp32, tf32 or fp16"),
        ({"precision": "up_proj=fp32"}, "no float layer has 'up_proj'.*c_attn"),
        ({"precision": "fp32", "bits": 4.5}, "has none"),
        ({"precision": "fp32", "backend": "numpy"}, "use the cuda backend"),
    ]:
        with pytest.raises(InputError, match=complaint):
            vkq.load(folder, **{"backend": "cuda"} | options)


def test_the_benchmark_times_float_weights(cuda_by_name, monkeypatch):
    monkeypatch.setitem(SHAPES, "smollm2-135m", Shape(1, 64, 64, 2, 1, 40))
    monkeypatch.setattr("vkq.tools.speed.WARM_UP_SECONDS", 0)
    line = "bench model --backend cuda --shape smollm2-135m --mode fp16 --head-bits 16 -p 0 -n 2"
    done = CliRunner().invoke(main, [*line.split(), "--precision", "fp16,down=tf32", "--json"])
    result = json.loads(done.stdout)
    assert result["bits_per_weight"] == result["head_bits_per_weight"] == 16
    assert result["decode_tokens_per_s"] > 0


def test_a_model_that_cannot_fit_is_refused(cuda):
    with pytest.raises(DeviceMemoryError, match="needs about .* --context"):
        cuda.load(gated_model(), CacheShape(1, 1 << 30, 1 << 24))


def test_closing_a_model_frees_all_that_it_took(cuda, monkeypatch):
    taken, allocate, release = set(), cuda.gpu.allocate, cuda.gpu.release
    monkeypatch.setattr(cuda.gpu, "allocate", lambda n: taken.add(at := allocate(n)) or at)
    monkeypatch.setattr(cuda.gpu, "release", lambda at: taken.discard(at) or release(at))
    runner, zero = cuda.load(gated_model(), SHAPE), np.zeros(1, np.int32)
    step = Step(zero, zero, zero, np.arange(6, dtype=np.int32)[None])
    runner.forward(step)
    assert taken
    runner.close()
    assert not taken
    with pytest.raises(vkq.Error, match="closed"):
        runner.forward(step)
