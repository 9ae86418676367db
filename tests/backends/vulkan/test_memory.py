"""The estimate before loading, and memory that is discrete, unified or not coherent."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import vkq
from faulty_driver import DEVICE_MEMORY, TINY, tiny_tokens
from tiny_models import write_llama
from vkq.backends.vulkan import VulkanBackend, as_used, find_device, memory_types, open_backend
from vkq.backends.vulkan.loader import ffi
from vkq.backends.vulkan.memory_types import (
    CACHED,
    COHERENT,
    LOCAL,
    VISIBLE,
    MemoryHeap,
    MemoryType,
    free_bytes,
    preferences,
)
from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.footprint import footprint
from vkq.dispatch.placement import FreeMemory, place
from vkq.engine import Engine
from vkq.errors import DeviceMemoryError, InputError
from vkq.graph.state import CacheShape
from vkq.tools.random_weights import SHAPES, Recipe, head_recipe, random_model

GIB = 1 << 30


def types_of(*flags):
    return [MemoryType(index, one, 0) for index, one in enumerate(flags)]


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_the_estimate_is_near_what_is_allocated(open_vulkan, kv_bits):
    shape = replace(SHAPES["smollm2-135m"], layers=8)
    graph = random_model(shape, Recipe.named("mixed"), head_recipe(4), 8192)
    with closing(Engine(open_vulkan("dot"), graph, 8192, kv_bits=kv_bits)) as engine:
        runner = engine.runner
        for rows in 512, 1024:
            runner.device.space.heap.arena(
                plan_scratch(runner.waves("body", rows, rows, True), 256)[1]
            )
        estimate = footprint(graph, runner.device.lowering.shape).total
        assert estimate == pytest.approx(runner.device.space.heap.allocated, rel=0.15)


def test_a_model_that_cannot_fit_is_refused_with_settings_that_do(tmp_path, driver, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_key_value_heads": 4}
    folder = write_llama(tmp_path, max_position_embeddings=4096, **sizes)
    monkeypatch.setenv("VKQ_MEMORY_MB", "24")
    with pytest.raises(DeviceMemoryError, match=r"needs about .* has 24.0 MiB free") as refusal:
        vkq.load(folder, backend="vulkan")
    assert not driver.calls["vkAllocateMemory"] and not driver.leaked
    context, bits = re.search(r"--context (\d+).*--bits ([\d.]+)", str(refusal.value)).groups()
    vkq.load(folder, backend="vulkan", context=int(context)).close()
    vkq.load(folder, backend="vulkan", bits=float(bits)).close()
    with pytest.raises(DeviceMemoryError):
        vkq.load(folder, backend="vulkan", context=int(context) + 64)
    monkeypatch.setenv("VKQ_MEMORY_MB", "lots")
    with pytest.raises(InputError, match="VKQ_MEMORY_MB"):
        vkq.load(folder, backend="vulkan")


def advice(graph, free):
    with pytest.raises(DeviceMemoryError) as refusal:
        place(graph, CacheShape(1, 4096, 64), FreeMemory(free), "the device")
    return str(refusal.value).partition(" free: ")[2]


@pytest.mark.parametrize("mode", ["bipolar8", "bipolar4", "ternary"])
def test_all_advice_fits_and_none_ruins_the_model(mode):
    shape = replace(SHAPES["smollm2-135m"], layers=8, vocabulary=64)
    graph = random_model(shape, Recipe.named(mode), head_recipe(8), 4096)
    whole = footprint(graph, CacheShape(1, 4096, 64))
    said = {free: advice(graph, free) for free in range(1 << 20, whole.total, 1 << 20)}
    for free, text in said.items():
        for cure in text.split(", or "):
            if cure.startswith(("--context", "--kv-bits")):
                context = int(re.search(r"--context (\d+)|$", cure)[1] or 4096)
                cache = CacheShape(1, context, context // 64, 8 if "--kv-bits" in cure else 16)
                assert footprint(graph, cache).total <= free
    everything = "\n".join(said.values())
    widths = [float(bits) for bits in re.findall(r"--bits ([\d.]+)", everything)]
    assert min(widths) == 4.5 if mode == "bipolar8" else not widths
    assert ("a smaller file of this model" in everything) == (mode != "ternary")
    assert "--kv-bits 8 with --context" in everything and "smaller model" in said[1 << 20]


def test_each_kind_of_device_gets_the_memory_that_suits_it():
    mappable = VISIBLE | COHERENT
    card = types_of(0, LOCAL, mappable, mappable | CACHED, LOCAL | mappable)
    phone = types_of(LOCAL, LOCAL | mappable, LOCAL | VISIBLE | CACHED)
    board = types_of(LOCAL | mappable)

    def best(types, is_discrete):
        uses = "device", "staging", "polled"
        return [preferences(types, use, is_discrete)[0].index for use in uses]

    assert best(card, True) == [1, 3, 3]
    assert len(preferences(card, "device", True)) == 1  # the driver is not to spill weights
    assert [one.index for one in preferences(card, "host", True)] == [3, 2]  # never the card's own
    assert best(phone, False) == [1, 2, 1]
    assert best(board, False) == [0, 0, 0]


@pytest.mark.parametrize(
    ("is_discrete", "heaps", "wanted"),
    [
        (True, [(7, True), (30, False), (1, True)], 7),
        (False, [(12, True)], 5),  # a phone's heap is all of its memory
        (False, [(1, True), (8, False)], 9),  # a carve-out beside shared memory
    ],
)
def test_free_memory_by_kind_of_device(monkeypatch, is_discrete, heaps, wanted):
    found = [MemoryHeap(64 * GIB, free * GIB, is_local) for free, is_local in heaps]
    monkeypatch.setattr(memory_types, "memory_of", lambda _: ([], found))
    monkeypatch.setattr(memory_types, "free_on_host", lambda: 5 * GIB)
    physical = find_device()
    gpu = replace(physical.capabilities, is_gpu=True)
    assert free_bytes(replace(physical, is_discrete=is_discrete, capabilities=gpu)) == wanted * GIB


def backend_as(**changes):
    return VulkanBackend(replace(as_used(find_device(), None), **changes))


@pytest.mark.skipif(find_device().is_discrete, reason="needs unified memory")
class TestOnUnifiedMemory:
    def test_only_a_discrete_card_loads_through_a_staging_buffer(self, driver):
        with closing(open_backend()) as backend, closing(Engine(backend, TINY, 64)):
            assert not driver.calls["vkCmdCopyBuffer"]
        with closing(backend_as(is_discrete=True)) as backend, closing(Engine(backend, TINY, 64)):
            assert driver.calls["vkCmdCopyBuffer"]
        assert tiny_tokens(backend_as(is_discrete=True)) == tiny_tokens()

    def test_a_full_heap_gives_way_to_the_next(self, driver, monkeypatch):
        wanted, types = tiny_tokens(), memory_types.memory_of(find_device())[0]
        full = MemoryType(31, LOCAL | VISIBLE | COHERENT, 0)
        monkeypatch.setattr(memory_types, "preferences", lambda *_: [full, *types])
        driver.replaced["vkAllocateMemory"] = lambda real, device, info, *rest: (
            DEVICE_MEMORY if info.memoryTypeIndex == full.index else real(device, info, *rest)
        )
        assert tiny_tokens() == wanted

    @pytest.mark.parametrize("is_discrete", [False, True])
    def test_memory_that_is_not_coherent_is_flushed(self, driver, monkeypatch, is_discrete):
        """The host sees a copy of each mapping, which only flushing and invalidating update."""
        types, heaps = memory_types.memory_of(find_device())
        not_coherent = [replace(types[0], flags=LOCAL | VISIBLE | CACHED)]
        monkeypatch.setattr(memory_types, "memory_of", lambda _: (not_coherent, heaps))
        sizes, views = {}, {}

        def allocate(real, device, info, allocator, out):
            result = real(device, info, allocator, out)
            sizes[out[0]] = info.allocationSize
            return result

        def map_copy(real, device, memory, offset, size, flags, out):
            result = real(device, memory, offset, size, flags, out)
            true = np.frombuffer(ffi.buffer(out[0], sizes[memory]), np.uint8)
            views[memory] = {"true": true, "cached": np.full_like(true, 0xEE)}
            out[0] = ffi.from_buffer(views[memory]["cached"])
            return result

        def copying(source, target):
            def call(real, device, count, span):
                part, view = slice(span.offset, span.offset + span.size), views[span.memory]
                view[target][part] = view[source][part]
                return real(device, count, span)  # the validation layer checks the alignment

            return call

        driver.replaced |= {
            "vkAllocateMemory": allocate,
            "vkMapMemory": map_copy,
            "vkFlushMappedMemoryRanges": copying("cached", "true"),
            "vkInvalidateMappedMemoryRanges": copying("true", "cached"),
        }
        data = np.arange(1, 251, dtype=np.uint32)
        with closing(backend_as(is_discrete=is_discrete)) as backend, backend.workspace() as space:
            at = space.heap.zeros(2000)
            space.transfers.write([(at.part(100, 1000), data)])
            got = space.transfers.read(at).view(np.uint32)
        np.testing.assert_array_equal(got, np.pad(data, (25, 225)))


def test_steps_of_every_size_share_one_arena(open_vulkan):
    from vkq.dispatch.arena import plan_scratch
    from vkq.tools.random_weights import Recipe, Shape, head_recipe, random_model

    graph = random_model(
        Shape(1, 512, 2048, 4, 2, 300), Recipe.named("binary"), head_recipe(1), 1024
    )
    with closing(open_vulkan("dot").load(graph, CacheShape(1, 1024, 16))) as runner:
        heap, rows = runner.device.space.heap, (1, 16, 128, 512, 1024)
        sizes = [plan_scratch(runner.waves("body", n, n, True), 256)[1] for n in rows]
        assert len(set(sizes)) == len(rows)
        assert len({heap.arena(size) for size in sizes}) == 1
