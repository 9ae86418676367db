"""Models that do not fit a device, and keep their embedding and some experts in host memory."""

import re
from contextlib import closing
from dataclasses import replace
from math import inf

import numpy as np
import pytest

import op_cases
from every_format import norm, projection
from gguf_blocks import encode
from gguf_files import tensors_of, write_gguf
from running import logits_in_steps
from vkq.api.context import default_context
from vkq.backends.base import CacheShape
from vkq.backends.cuda.memory import _HostHeap
from vkq.backends.spirv.experts import copy_task
from vkq.backends.vulkan import VulkanBackend, find_device, memory_types
from vkq.backends.vulkan.memory_types import MemoryHeap
from vkq.checkpoints.gguf.matrices import read_matrix
from vkq.dispatch.footprint import footprint, host_bytes
from vkq.dispatch.offload import offloaded
from vkq.dispatch.placement import FreeMemory, place
from vkq.errors import DeviceMemoryError
from vkq.graph.builder import Builder
from vkq.graph.ops import Embed, ExpertMatmul
from vkq.graph.passes.fuse import fuse
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

MIB = 1 << 20
WIDTH, EXPERTS, USED = 256, 16, 2
SHAPE, LONG = CacheShape(1, 16, 1), CacheShape(1, 4096, 64)


def mixture(matrix, layers, tied=False, attend=False, tables="float16"):
    """Every matrix of experts is this one. Each op has its own copy on a device."""
    rng, g = np.random.default_rng(0), Builder()
    table, head = (projection(rng, 1024, WIDTH, tables) for _ in range(2))
    x = g.embed(table, WIDTH)
    for _ in g.layers(layers):
        x = x + x.attend(x, x, 64) if attend else x
        scores = g.embed_position(rng.normal(size=(16, EXPERTS)).astype(np.float32))
        h, routing = norm(rng, x), scores.route(USED)
        gate, up, down = (Projection("experts", matrix, InputTransform()) for _ in range(3))
        gate, up = (routing.matmul(h, one, shared_input=True) for one in (gate, up))
        x = x + routing.combine(
            routing.matmul(gate.activate("silu") * up, down, shared_input=False)
        )
    return g.graph(x.matmul(table if tied else head), 32768)


@pytest.fixture(scope="module")
def q8_0(tmp_path_factory):
    """A file's matrix of about 1 MiB, which a device repacks."""
    weights = np.random.default_rng(0).normal(0, 0.05, (EXPERTS * WIDTH, WIDTH))
    path = tmp_path_factory.mktemp("experts") / "w.gguf"
    return read_matrix(tensors_of(write_gguf(path, {}, {"w": encode(weights, "Q8_0")}))["w"])


@pytest.fixture(params=["vulkan", "cuda"])
def card(request):
    """A discrete card. Vulkan's bindings are so small that gate and up take two shards."""
    if request.param == "cuda":
        yield request.getfixturevalue("cuda")
        return
    physical = replace(find_device(), is_discrete=True)
    caps = replace(physical.capabilities.up_to("dot"), binding_bytes=3 * MIB // 2)
    with closing(VulkanBackend(physical, caps)) as backend:
        yield backend


def on_host(graph, kind):
    return [op.on_host for op in graph.body.find(kind)]


def is_on_host(runner, buffer, pinned):
    if hasattr(runner.device, "space"):
        return buffer.place.slab in runner.device.space.heap.on_host()._slabs
    return buffer in pinned


def test_logits_stay_the_same(card, q8_0, monkeypatch, caplog):
    """Steps of one token read experts in place. The first step copies them."""
    graph, ids, sizes = mixture(q8_0, 2), list(range(11)), [9, 1, 1]
    wanted = logits_in_steps(card, graph, ids, sizes)
    assert not caplog.messages
    monkeypatch.setenv("VKQ_MEMORY_MB", "6")
    np.testing.assert_array_equal(logits_in_steps(card, graph, ids, sizes), wanted)
    assert np.isfinite(wanted).all()
    assert caplog.messages == [
        f"this model needs about 9.1 MiB, but {card.device} has 6.0 MiB free: keeping the "
        "embedding (0.5 MiB) and 100% of the experts (6.4 MiB) in host memory, "
        "and 4.4 MiB on the device"
    ]


def test_a_copy_may_need_more_workgroups_than_one_axis_has(open_vulkan):
    backend, data = open_vulkan("portable"), np.arange(9001, dtype=np.uint32)
    with backend.workspace() as space:
        source, target = space.heap.upload([data]), space.heap.zeros(data.nbytes + 8)
        task = copy_task(replace(backend.capabilities, groups=5), source, target)
        assert 1 < min(task.grid[:2]) <= max(task.grid) <= 5
        space.record([[task]]).run()
        np.testing.assert_array_equal(space.heap.read(target).view(np.uint32), np.pad(data, (0, 2)))


def test_float_experts_with_biases_stay_the_same_on_cuda(cuda):
    graph, ids = op_cases.graph_of("experts"), list(range(10))
    moved = offloaded(graph, inf, inf)
    assert all(on_host(moved, ExpertMatmul))
    np.testing.assert_array_equal(*(logits_in_steps(cuda, g, ids, [9, 1]) for g in (moved, graph)))


def test_the_device_keeps_to_its_limit_and_prefill_reads_the_host_once(card, q8_0, monkeypatch):
    pinned, allocate = set(), _HostHeap.allocate
    monkeypatch.setattr(
        _HostHeap, "allocate", lambda *given: pinned.add((at := allocate(*given)).buffer) or at
    )
    monkeypatch.setattr("vkq.backends.vulkan.memory._MAX_SLAB", 64 << 10)  # to the model's scale
    monkeypatch.setenv("VKQ_MEMORY_MB", "9")
    with closing(card.load(mixture(q8_0, 3), SHAPE)) as runner:

        def host_reads(rows):
            tasks = (task for wave in runner.waves("body", rows) for task in wave)
            placed = ((t.kernel, at.buffer) for t in tasks for at in t.reads if at.buffer.place)
            return [read for read in placed if is_on_host(runner, read[1], pinned)]

        decode, prefill = host_reads(1), host_reads(64)
        assert 6 * MIB < runner.device.lowering.memory.allocated <= 9 * MIB
    assert "copy_words" not in dict(decode)
    assert {kernel for kernel, _ in prefill} == {"embed", "copy_words"}
    copied = [buffer for kernel, buffer in prefill if kernel == "copy_words"]
    assert len(copied) == len(set(copied))
    assert set(copied) == {buffer for kernel, buffer in decode if kernel != "embed"}


def test_no_more_moves_than_must(q8_0):
    graph = mixture(q8_0, 8)
    need, moved = footprint(graph, SHAPE).total, []
    assert place(graph, SHAPE, FreeMemory(need, inf), "card") is graph
    for free in range(need - 1, 6 * MIB, -MIB):
        placed = place(graph, SHAPE, FreeMemory(free, inf), "card")
        assert free - 4 * MIB < footprint(placed, SHAPE).total <= free - free // 32
        assert on_host(placed, Embed) == [True]
        assert len(fuse(placed).body.ops) == len(fuse(graph).body.ops)
        moved.append(host_bytes(placed))
    assert moved == sorted(moved) and moved[-1] > 20 * MIB
    assert not any(on_host(offloaded(graph, 1, inf), ExpertMatmul))  # the embedding goes first


def test_a_tied_embedding_stays_on_the_device(q8_0):
    placed = offloaded(mixture(q8_0, 2, tied=True), inf, inf)
    assert on_host(placed, Embed) == [False] and all(on_host(placed, ExpertMatmul))


def test_a_large_model_keeps_its_embedding_on_the_host_of_a_discrete_card(monkeypatch, caplog):
    graph = Builder()
    table, matrix = (projection(np.random.default_rng(0), WIDTH, WIDTH, "float16") for _ in "ab")
    x = graph.embed(table, WIDTH)
    for _ in graph.layers(2):
        x = x + x.matmul(matrix)
    untied, tied = (graph.graph(x.matmul(head), 16) for head in (matrix, table))

    def moves(model, host):
        return on_host(place(model, SHAPE, FreeMemory(1 << 40, host), "card"), Embed) == [True]

    assert not moves(untied, inf)
    monkeypatch.setattr("vkq.dispatch.offload._LARGE_MODEL", 2 * WIDTH**2)
    assert moves(untied, inf) and not caplog.messages
    assert not (moves(tied, inf) or moves(untied, None) or moves(untied, 1000))


def test_an_embedding_that_fuses_stays_on_the_host():
    assert on_host(fuse(offloaded(op_cases.graph_of("soft_caps"), inf, inf)), Embed) == [True]


def test_the_default_context_never_costs_experts_their_place(q8_0):
    graph = mixture(q8_0, 1, attend=True)
    contexts = {free: default_context(graph, free, 1, 16) for free in range(0, 99 * MIB, 3 * MIB)}
    for free, context in contexts.items():
        assert context == 4096 or footprint(graph, CacheShape.for_engine(1, context)).total <= free
    assert min(contexts.values()) == 4096 < max(contexts.values())


def refusal(graph, free, shape=LONG):
    try:
        place(graph, shape, free, "card")
    except DeviceMemoryError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("host", [inf, 8 * MIB])
def test_what_the_error_offers_does_fit(q8_0, host):
    graph, offers = mixture(q8_0, 8, attend=True), set()
    for free in (FreeMemory(size * MIB, host) for size in range(4, 66, 4)):
        text = refusal(graph, free)
        for cure in text.partition(": ")[2].split(", or "):
            context = int(re.search(r"--context (\d+)|$", cure)[1] or 4096)
            shape = CacheShape(1, context, context // 64, 8 if "--kv-bits" in cure else 16)
            if cure.startswith(("--context", "--kv-bits")):
                assert not refusal(graph, free, shape)
            elif found := re.match(r"room to pin ([\d.]+) MiB", cure):
                assert not refusal(graph, replace(free, host=(float(found[1]) + 0.05) * MIB))
            elif found := re.match(r"--bits ([\d.]+)", cure):
                mode = f"bipolar{int(float(found[1]) - 0.25)}"  # the rest is for scales
                smaller = projection(np.random.default_rng(0), *q8_0.shape, mode).matrix
                rounded = mixture(smaller, 8, attend=True, tables="bipolar8")
                assert not refusal(rounded, free, shape)
            offers.add(cure.partition(" ")[0])
        assert not text or "of the experts" in text
        assert not text or ("can pin only 8.0 MiB" in text) == (host < inf)
    assert offers >= {"--context", "--kv-bits", "--bits"} and ("room" in offers) == (host < inf)


def test_a_gpu_that_shares_the_hosts_memory_refuses(cuda, q8_0, monkeypatch):
    monkeypatch.setenv("VKQ_MEMORY_MB", "6")
    monkeypatch.setattr(cuda.gpu, "is_discrete", False)
    with closing(VulkanBackend(replace(find_device(), is_discrete=False))) as vulkan:
        for backend in vulkan, cuda:
            with pytest.raises(DeviceMemoryError, match="has 6.0 MiB free: ") as error:
                backend.load(mixture(q8_0, 2), SHAPE)
            assert "host memory" not in str(error.value)


@pytest.mark.parametrize(("pinnable", "wanted"), [(inf, 30), (20, 20)])
def test_vulkan_pins_no_more_than_its_heap_on_the_host(monkeypatch, pinnable, wanted):
    heaps = [MemoryHeap(64, 7, is_local=True), MemoryHeap(64, 30, is_local=False)]
    monkeypatch.setattr(memory_types, "memory_of", lambda _: ([], heaps))
    monkeypatch.setattr(memory_types, "pinnable_on_host", lambda: pinnable)
    assert memory_types.free_host_bytes(replace(find_device(), is_discrete=True)) == wanted
