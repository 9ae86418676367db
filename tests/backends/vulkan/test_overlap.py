"""Work that shares waves gives the serial order's results."""

import itertools
import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkq
from environment import ON_GPU
from matrices import relative_error
from tiny_models import VOCABULARY, oracle_logits, write_llama, write_model
from vkq.api.options import Options
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.backends.spirv.overlap import default_overlap, store_overlap, stored_overlap
from vkq.backends.spirv.tasks import spirv_task
from vkq.dispatch.overlap import OverlapConfig
from vkq.dispatch.tasks import Buffer, Range
from vkq.dispatch.waves import interleave
from vkq.engine import Engine
from vkq.errors import DeviceError
from vkq.models import build_graph, open_checkpoint
from vkq.tools.benchmarks.comparison import SERIAL
from vkq.tools.benchmarks.overlap_model import ModelBench

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 700).tolist()
SPAN = st.tuples(st.integers(0, 2), st.integers(0, 6), st.integers(1, 4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return write_llama(folder, num_hidden_layers=5, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def graph(folder):
    return build_graph(open_checkpoint(folder))


@pytest.fixture
def bench(open_vulkan, graph):
    bench = ModelBench(open_vulkan("dot"), graph, 128)
    with closing(bench.runner):
        yield bench


@given(st.lists(st.lists(st.tuples(SPAN, SPAN))), st.integers(0, 4), st.randoms())
def test_interleaved_microbatches_hold_no_hazard_and_give_the_serial_result(spans, stagger, random):
    buffers = [Buffer(10, place=index) for index in range(3)]

    def copy(source, result):
        ranges = [Range(buffers[which], *extent) for which, *extent in (source, result)]
        bindings = dict(zip(("source", "result"), ranges, strict=True))
        return spirv_task("ceiling_copy", {}, bindings, (1, 1, 1))

    def cells(at):
        return {(at.buffer.place, index) for index in range(at.offset, at.offset + at.size)}

    def run(order):
        memory = {}
        for task in order:
            seen = [memory.get(cell) for cell in sorted(cells(task.reads[0]))]
            memory |= dict.fromkeys(cells(task.writes[0]), hash((id(task), *seen)))
        return memory

    microbatches = [list(itertools.starmap(copy, microbatch)) for microbatch in spans]
    waves = interleave(microbatches, stagger)
    for a, b in (pair for wave in waves for pair in itertools.permutations(wave, 2)):
        assert not cells(a.writes[0]) & (cells(b.reads[0]) | cells(b.writes[0]))
    shuffled = [task for wave in waves for task in random.sample(wave, len(wave))]
    assert len(shuffled) == sum(map(len, microbatches))
    assert run(shuffled) == run(itertools.chain(*microbatches))


def test_every_schedule_is_bit_identical_to_the_serial_order(bench):
    """Each schedule runs 1,000 times on a GPU, and every pass follows one on other tokens."""
    for case in bench.prefill(100, 32), bench.decode(9), bench.sequences(2):
        comparison, results = case.comparison, []
        for waves in comparison.schedules.values():
            with closing(comparison.space.program(waves)) as program:
                passes = 1000 if ON_GPU and results else 1
                results.append({comparison.outputs(program.run).tobytes() for _ in range(passes)})
        assert len(results) > 3
        assert len(set.union(*results)) == 1
        assert np.isfinite(np.frombuffer(*results[0], np.float32)).all()


def test_a_wavefront_puts_different_layers_in_one_wave(bench):
    schedules = bench.prefill(100, 32).comparison.schedules
    assert all(len(wave) == 1 for wave in schedules[SERIAL])
    assert len(schedules["wavefront, stagger 0"]) < len(schedules["no wavefront"]) / 3
    caches = [
        {task.arguments["cache"] for task in wave if "cache" in task.arguments}
        for wave in schedules["wavefront, stagger 9"]
    ]
    assert max(map(len, caches)) == 4  # each of four chunks is in a layer of its own


def test_prefetch_keeps_to_its_budget_and_adds_no_wave(bench):
    runner = bench.runner
    plain = runner.waves("decode", 1, 10)
    runner.overlap = OverlapConfig(prefetch_bytes=40_000)
    waves = runner.waves("decode", 1, 10)
    assert len(waves) == len(plain)
    fetching = [index for index, wave in enumerate(waves) if wave[-1].label == "prefetch"]
    assert len(fetching) == 5
    for index in fetching:
        attention, *fetches = waves[index]
        assert attention.label.startswith("attention")
        assert sum(task.reads[0].size for task in fetches) == 40_000
        following = [task.arguments.get("weights") for task in itertools.chain(*waves[index + 1 :])]
        assert fetches[0].reads[0] == next(filter(None, following))


def test_a_schedule_with_other_results_is_not_timed(bench):
    comparison = bench.decode(9).comparison
    serial = comparison.schedules[SERIAL]
    broken = replace(comparison, schedules={SERIAL: serial, "no embedding": serial[1:]})
    with pytest.raises(DeviceError, match="'no embedding' differ"):
        broken.measure(1)


def test_a_prompt_of_two_chunks_matches_transformers(open_vulkan, folder, graph):
    with closing(Engine(open_vulkan("dot"), graph, len(IDS))) as engine:
        assert engine.runner.max_rows > len(IDS) > engine.runner.overlap.chunk
        got = engine.logits(IDS, first=500)
    assert max(map(relative_error, got, oracle_logits(folder, IDS)[500:])) < 2e-2


@pytest.mark.parametrize("tier", ["dot", "matrix"])  # in two microbatches, and in one
def test_many_sequences_decode_as_they_do_alone(open_vulkan, graph, tier):
    table, count = np.arange(11, dtype=np.int32)[:, None], 11

    def decode(runner, rows):
        rows = np.array(rows, np.int32)
        runner.forward(Step(np.array(IDS, np.int32)[rows], rows, rows * 0, table))
        return np.array(list(runner.generate(range(len(rows)), [Sampling()] * len(rows), 4))).T

    with closing(open_vulkan(tier).load(graph, CacheShape(count, 64, count))) as runner:
        together = decode(runner, range(count))
        alone = np.concatenate([decode(runner, [row]) for row in range(count)])
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"prefill_stagger": 3}', b"\xff"])
def test_a_saved_config_is_used_unless_it_is_damaged(
    open_vulkan, graph, tmp_path, monkeypatch, damage
):
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))
    backend, saved = open_vulkan("dot"), OverlapConfig(prefill_stagger=5, prefetch_bytes=4096)
    store_overlap(backend.physical.identity, saved)
    with closing(Engine(backend, graph, 8, "serial")) as engine:
        assert engine.runner.overlap == replace(saved, serial=True)
    (path,) = tmp_path.glob("tuned/*.overlap.json")
    wrong = json.loads(path.read_bytes()) | {"decode_stagger": "3"}
    for contents in damage, json.dumps(wrong).encode():
        path.write_bytes(contents)
        caps = backend.capabilities
        assert stored_overlap(backend.physical.identity, caps) == default_overlap(caps)


def side_by_side_logits(folder, ids, firsts):
    """transformers, with hooks that give each pair's second layer the first one's input."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    layers, held = model.model.layers if hasattr(model, "model") else model.transformer.h, {}

    def redirect(layer, inputs):
        held["added"] = inputs[0] - held["input"]
        return held["input"], *inputs[1:]

    for first in firsts:
        layers[first].register_forward_pre_hook(lambda _, inputs: held.update(input=inputs[0]))
        layers[first + 1].register_forward_pre_hook(redirect)
        layers[first + 1].register_forward_hook(lambda _, inputs, out: out + held["added"])
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize(
    ("model_type", "span", "firsts", "said"),
    [("llama", ":", [0, 2], "0 to 3"), ("gpt2", "1:5", [1, 3], "1 to 4")],
)
def test_parallel_layers_match_transformers(tmp_path, caplog, model_type, span, firsts, said):
    folder, ids = write_model(tmp_path, model_type, num_hidden_layers=5), IDS[:50]
    with vkq.load(folder, backend="numpy", parallel_layers=span) as model:
        got = model.logits(ids)
    assert f"Layers {said} run side by side in pairs: this changes the model" in caplog.text
    assert relative_error(got, side_by_side_logits(folder, ids, firsts)) < 2e-3
    assert relative_error(got, oracle_logits(folder, ids)) > 0.1


def test_parallel_layers_share_waves_on_vulkan(open_vulkan, folder, graph):
    backend, paired = open_vulkan("dot"), Options(parallel_layers="1:").rewrite(graph)
    with (
        closing(Engine(backend, graph, 64)) as plain,
        closing(Engine(backend, paired, 64)) as engine,
    ):
        before, after = (len(one.runner.waves("body", 1, 1)) for one in (plain, engine))
        results = [engine.logits(IDS[:count]) for count in (30, 3)]  # 3 are merged on reading
    layer = (before - 1) // 5
    assert after == before - 2 * layer + 1  # a pair takes one layer's waves; the last merge waits
    wanted = side_by_side_logits(folder, IDS[:30], [1, 3])
    assert all(relative_error(got, wanted[: len(got)]) < 5e-3 for got in results)


@pytest.mark.parametrize("span", ["", "3", "2:3", "4:2", "0:6", "-2:", "a:b", "1:3:1", (0, 2)])
def test_a_bad_range_of_layers_is_refused(folder, span):
    with pytest.raises(vkq.Error, match="parallel layers"):
        vkq.load(folder, backend="numpy", parallel_layers=span)
