"""What a device makes of a file's bytes, against the host's conversion of them."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from running import graph_of
from tiny_formats import write_case
from vkq.backends.cuda.memory import Heap
from vkq.backends.cuda.repack import CudaRepacker
from vkq.backends.vulkan.repack import VulkanRepacker
from vkq.dispatch import repack
from vkq.dispatch.upload import upload_whole
from vkq.graph.fused import FusedMatmul, GatePair
from vkq.graph.passes.fuse import fuse
from vkq.weights.projection import converted

CASES = ["gptq2", "gptq3-act-order", "gptq4-symmetric", "gptq8-whole-row", "awq", "bitnet-packed"]


@pytest.fixture(params=["vulkan", "cuda"])
def device(request, open_vulkan):
    """Memory, and a repacker for it."""
    if request.param == "vulkan":
        backend = open_vulkan("portable")
        with backend.workspace() as space, closing(VulkanRepacker(backend.workspace())) as repacker:
            yield space.heap, repacker
    else:
        gpu = request.getfixturevalue("cuda").gpu
        with closing(Heap(gpu)) as heap, closing(CudaRepacker(gpu)) as repacker:
            yield heap, repacker


@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_repacked_as_the_host_would_lay_it_out(device, tmp_path, monkeypatch, name):
    (memory, repacker), runs = device, []
    run = repacker.run
    monkeypatch.setattr(repack, "_rows_at_once", lambda whole: 64)
    monkeypatch.setattr(repacker, "run", lambda *given: runs.append(run(*given)))
    matmuls = fuse(graph_of(write_case(tmp_path, name)[0])).layers[0].find(FusedMatmul)
    for op in matmuls:
        interleave, first = isinstance(op.epilogue, GatePair), converted(op.projections[0].matrix)
        on_host = [replace(p, matrix=converted(p.matrix)) for p in op.projections]
        got, wanted = (
            upload_whole(projections, memory, interleave, repacker).shards[0]
            for projections in (op.projections, on_host)
        )
        assert got.push == wanted.push
        modes = np.tile(first.modes[0], (-(-op.rows // 32), 1))
        blank = replace(first, shape=(op.rows, first.shape[1]), modes=modes)
        (planes, rest), (host_planes, host_rest) = (
            np.split(memory.read(shard.at).view(np.uint32), [shard.push["scales_at"]])
            for shard in (got, wanted)
        )
        # As values, since the padding may differ.
        values = [replace(blank, words=words).values() for words in (planes, host_planes)]
        np.testing.assert_array_equal(*values)
        np.testing.assert_array_equal(rest, host_rest)
    assert len(runs) > len(matmuls)
