"""Weights are converted and uploaded a run of rows at a time."""

import tracemalloc
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from gguf_blocks import encode
from gguf_files import convert
from running import graph_of
from tiny_formats import write_case
from tiny_models import write_llama
from vkq.backends.base import CacheShape
from vkq.backends.spirv.matmul import upload_for
from vkq.checkpoints.gguf import matrices
from vkq.dispatch import upload
from vkq.dispatch.progress import following_loads
from vkq.models import build_graph, open_checkpoint
from vkq.quantize import describe
from vkq.weights import deferred, layout
from vkq.weights.deferred import DeferredMatrix
from vkq.weights.layout import format_of
from vkq.weights.pack import pack
from vkq.weights.projection import Projection, stack

CACHE = CacheShape(1, 64, 1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), tokenizer=False)


@pytest.mark.parametrize(
    "name",
    [
        "bitnet-packed",
        "bitnet-values",
        "bitnet-master",
        "unpacked-ternary-shards",
        "gptq3-act-order",
        "gptq4-symmetric",
        "awq",
    ],
)
def test_runs_of_rows_add_up_to_the_matrix(tmp_path, monkeypatch, name):
    stored, _ = write_case(tmp_path, name)
    wholes = [p.matrix.packed() for p, _ in graph_of(stored).block_projections()]
    monkeypatch.setattr(deferred, "_WEIGHTS_AT_ONCE", 1)
    for (projection, _), whole in zip(graph_of(stored).block_projections(), wholes, strict=True):
        matrix = projection.matrix
        assert (format_of(matrix), matrix.nbytes) == (format_of(whole), whole.nbytes)
        np.testing.assert_array_equal(matrix.to_float(), whole.to_float())
        np.testing.assert_array_equal(matrix.row_slice(32, 61).to_float(), whole.to_float()[32:61])


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_runs_of_rows_land_where_the_whole_matrix_would(
    open_vulkan, monkeypatch, interleave, scaled
):
    rng = np.random.default_rng(0)
    tops = rng.choice([1, 7, 255], (2, 10, 3)).repeat(32, 1).repeat(128, 2)  # a mode for each block
    values = rng.integers(-tops, tops) | 1
    scales = rng.random((2, 320, 6)) if scaled else (None, None)
    parts = [
        Projection("w", pack(v, scales=s), bias=rng.random(320, np.float32))
        for v, s in zip(values, scales, strict=True)
    ]
    tiles = [(p, top) for p in parts for top in range(0, 320, 32)]
    tiles.sort(key=lambda tile: tile[1] if interleave else 0)
    whole = Projection(
        "w",
        stack([p.matrix.row_slice(top, top + 32) for p, top in tiles]),
        bias=np.concatenate([p.bias[top : top + 32] for p, top in tiles]),
    )
    backend = open_vulkan("dot")
    device = replace(backend.capabilities, binding_bytes=200 << 10)

    def uploaded(*arguments, **options):
        with backend.workspace() as space:
            weights = upload_for(*arguments, space.heap, device, **options)
            return [(p.push, space.transfers.read(p.at).tobytes()) for p in weights.shards]

    wanted = uploaded([whole])
    assert len(wanted) == 2
    monkeypatch.setattr(upload, "_WEIGHTS_AT_ONCE", 1)
    assert uploaded(parts, interleave=interleave) == wanted


def test_the_host_converts_no_weights_of_a_gguf_file(open_vulkan, llama, tmp_path, monkeypatch):
    path = convert(llama, "Q4_0").write(tmp_path / "model.gguf")
    monkeypatch.delattr(matrices, "_unpack")
    monkeypatch.delattr(layout, "repack")
    graph, reports = build_graph(open_checkpoint(path)), []
    assert describe(graph) == (4.5, {"bipolar4": 1.0})
    with following_loads(lambda *report: reports.append(report)):
        open_vulkan("dot").load(graph, CACHE).close()
    assert reports and reports == [(done + 1, len(reports)) for done in range(len(reports))]


@pytest.mark.parametrize("kind", ["Q8_0", "F32"])
def test_loading_never_holds_a_whole_matrix(open_vulkan, tmp_path, monkeypatch, kind):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 4096}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 16}
    converted = convert(write_llama(tmp_path, tokenizer=False, **sizes), kind)
    path, backend = converted.write(tmp_path / "model.gguf"), open_vulkan("dot")
    for module in deferred, upload:
        monkeypatch.setattr(module, "_WEIGHTS_AT_ONCE", 1 << 16)
    tracemalloc.start()
    try:
        graph = graph_of(path)
        with closing(backend.load(graph, CACHE)):
            _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20  # the head in Q8_0 and the paired queries in F32 are 4 MiB each


def test_ternary_floats_in_a_gguf_file_become_ternary(llama, tmp_path):
    converted = convert(llama, "I2_S", vocabulary_kind="F16")
    floats = {name: encode(stored.weights, "F32") for name, stored in converted.tensors.items()}
    wanted = graph_of(converted.write(tmp_path / "packed.gguf"))
    graph = graph_of(converted.write(tmp_path / "floats.gguf", tensors=floats))
    assert describe(graph)[1] == {"ternary": 1.0}
    for (ours, _), (theirs, _) in zip(
        graph.block_projections(), wanted.block_projections(), strict=True
    ):
        assert isinstance(ours.matrix, DeferredMatrix) and ours.transform.act_bits == 8
        np.testing.assert_array_equal(ours.matrix.to_float(), theirs.matrix.to_float())
