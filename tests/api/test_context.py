"""The default context."""

import numpy as np
import pytest

import vkq
from tiny_models import write_llama, write_model
from vkq.api.context import default_context
from vkq.backends.numpy.backend import NumpyBackend
from vkq.errors import DeviceMemoryError
from vkq.models import build_graph, open_checkpoint

MIB = 1 << 20
# Two layers, with keys and values for two heads of 32 halves; and 16 pairs of RoPE's floats.
POSITION_BYTES = 2 * 2 * 2 * 32 * 2 + 16 * 8


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=131072)


def test_the_cache_takes_up_to_a_quarter_of_what_is_left(long_model):
    graph = build_graph(open_checkpoint(long_model))
    assert default_context(graph, 0, 1, 16) == 4096
    assert default_context(graph, 1 << 40, 1, 16) == 32768
    free = 4 * 20480 * POSITION_BYTES
    assert default_context(graph, free, 1, 16, with_weights=False) == 20480
    one, two, narrow = (
        default_context(graph, free, *sizes) for sizes in [(1, 16), (2, 16), (1, 8)]
    )
    assert 4096 < two < one < 20480 < narrow


def test_the_context_follows_a_devices_free_memory(long_model, monkeypatch):
    monkeypatch.setenv("VKQ_MEMORY_MB", "40")
    with vkq.load(long_model, backend="vulkan") as model:
        assert 4096 < model.context <= 10 * MIB / POSITION_BYTES


@pytest.mark.parametrize(("original", "expected"), [(2048, 32768), (4096, 4096), (8192, 8192)])
def test_longrope_keeps_the_factors_that_it_has_at_4096(tmp_path, monkeypatch, original, expected):
    monkeypatch.setattr(NumpyBackend, "free_bytes", lambda self: 1 << 40)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [4.0] * 12}
    folder = write_model(
        tmp_path,
        "phi3",
        max_position_embeddings=131072,
        original_max_position_embeddings=original,
        rope_parameters=rope | {"rope_theta": 1e4, "original_max_position_embeddings": original},
    )
    with (
        vkq.load(folder, backend="numpy") as model,
        vkq.load(folder, backend="numpy", context=4096) as short,
    ):
        assert model.context == expected
        assert np.array_equal(model.logits(range(9)), short.logits(range(9)))


def test_only_a_default_context_gives_way_when_memory_is_refused(long_model, monkeypatch):
    load = NumpyBackend.load

    def refusing(self, graph, cache, order):
        if cache.context > 10000:
            raise DeviceMemoryError("too long")
        return load(self, graph, cache, order)

    monkeypatch.setattr(NumpyBackend, "load", refusing)
    monkeypatch.setattr(NumpyBackend, "free_bytes", lambda self: 1 << 40)
    with vkq.load(long_model, backend="numpy") as model:
        assert model.context == 8192
    with pytest.raises(DeviceMemoryError):
        vkq.load(long_model, backend="numpy", context=16384)
