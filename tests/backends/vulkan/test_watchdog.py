"""Submissions are sized by their measured time, and cutting a step changes no result."""

import itertools
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faulty_driver import PROMPT, TINY
from vkq.backends.base import Sampling
from vkq.backends.spirv import segments
from vkq.backends.spirv.pipelines import pipeline
from vkq.backends.spirv.segments import Cutter, Pace, whole, work_of
from vkq.backends.spirv.tasks import spirv_task
from vkq.backends.vulkan import VulkanBackend, as_used, find_device, program
from vkq.dispatch.tasks import Cost
from vkq.engine import Engine

KERNELS = ["decode_dot", "attention_matrix", "sample_scan"]
TASKS = st.builds(
    lambda name, groups, work: spirv_task(name, {}, {}, groups, cost=Cost(1, work)),
    st.sampled_from(KERNELS),
    st.tuples(*[st.integers(1, 5)] * 3),
    st.integers(1, 300),
)


def cut(waves, budget, fewest=1):
    cutter = Cutter(whole(waves), 1, fewest)
    while not cutter.done:
        yield cutter.take(budget)


def workgroups(part):
    axes = (range(first, first + n) for first, n in zip(part.first, part.groups, strict=True))
    return [(part.wave, id(part.task), *group) for group in itertools.product(*axes)]


def test_the_axes_that_a_shader_counts_are_read_from_it():
    assert [pipeline(name).counted_axes for name in KERNELS] == [set(), {1}, {0}]


@given(
    st.lists(st.lists(TASKS, min_size=1, max_size=3), min_size=1, max_size=4), st.integers(0, 99)
)
def test_segments_run_every_workgroup_once_and_in_order(waves, budget):
    pieces = list(cut(waves, budget))
    parts = [part for segment, _ in pieces for part in segment]
    assert [g for p in parts for g in workgroups(p)] == [
        g for p in whole(waves) for g in workgroups(p)
    ]
    last = {part.wave: part for part in parts}
    assert [part for part in parts if part.ends_wave] == list(last.values())
    for part in parts:
        assert all(
            part.groups[a] == part.task.grid[a] for a in pipeline(part.task.kernel).counted_axes
        )
    for (first, *_), work in pieces:
        one_group = work_of(first.task, 1) / math.prod(first.task.grid)
        assert work <= budget + 2 * one_group or pipeline(first.task.kernel).counted_axes


def test_a_dispatch_is_not_cut_finer_than_the_device_is_wide():
    waves = [[spirv_task("decode_dot", {}, {}, (50, 1, 1), cost=Cost(1, 1000))]]
    assert [part.groups[0] for (part,), _ in cut(waves, 1, fewest=16)] == [16, 16, 18]
    assert len(list(cut(waves, 1, fewest=math.inf))) == 1


def llama_8b(rows):
    layer = [
        spirv_task("prefill_dot", {}, {}, (n // 64, rows, 1), cost=Cost(rows, n * 4096))
        for n in (6144, 4096, 28672, 14336)
    ]
    layer.append(spirv_task("attention", {}, {}, (1, 32, rows), cost=Cost(rows, 8192, 0, True)))
    return whole([[task] for task in layer] * 32)


def simulate(pace, parts, positions, rate):
    """The seconds of each submission, on a device where attention is dearer than is assumed."""
    cutter, times = Cutter(parts, positions, program.MIN_GROUPS), []
    while not cutter.done:
        segment, work = cutter.take(pace.budget)
        true_work = sum(
            work_of(p.task, 2 * positions) * math.prod(p.groups) / math.prod(p.task.grid)
            for p in segment
        )
        times.append(80e-6 + true_work / rate)
        pace.observe(work, times[-1])
    return times


@pytest.mark.parametrize("rate, rows", [(3e8, 1), (2e10, 8), (1e12, 512)])
@pytest.mark.parametrize("positions", [1, 8192])
def test_submissions_take_about_100_ms_on_a_device_of_any_speed(rate, rows, positions):
    times = simulate(Pace(program.FIRST_BUDGET), llama_8b(rows), positions, rate)
    assert max(times) < 0.5
    assert 0.05 < np.median(times[5:]) < 0.15


def test_a_fast_discrete_card_has_whole_steps():
    def is_whole(pace, parts):
        return sum(work_of(part.task, 4096) for part in parts) <= pace.budget

    pace = Pace(132 * program.FIRST_BUDGET_OF_A_DISCRETE_UNIT)
    assert is_whole(pace, llama_8b(1))  # decode, from the first token
    assert len(simulate(pace, llama_8b(512), 256, 1.2e14)) <= 4
    assert is_whole(pace, llama_8b(512))  # prefill, from the second prompt


def open_as(is_discrete):
    physical = replace(as_used(find_device(), None), is_discrete=is_discrete)
    return closing(VulkanBackend(physical))


@pytest.fixture
def impatient(monkeypatch):
    """Calling it makes every submission seem too slow."""

    def start():
        monkeypatch.setattr(segments, "TARGET_SECONDS", 1e-9)
        monkeypatch.setattr(segments, "MIN_WORK", 1e5)

    return start


@pytest.mark.parametrize("is_discrete", [False, True])
def test_slow_steps_are_cut_and_give_the_same_results(driver, impatient, is_discrete):
    def results(engine):
        logits = [engine.logits(PROMPT[:n], first=n - 1) for n in (32, 33, 513)]
        return np.vstack(logits).tobytes(), list(engine.generate(PROMPT[:513], Sampling(), 4))

    with open_as(is_discrete) as backend, closing(Engine(backend, TINY, 1024)) as engine:
        wanted = results(engine)
        impatient()
        results(engine)  # each program learns that it is slow
        driver.calls.clear()
        assert results(engine) == wanted
        assert driver.calls["vkCmdDispatchBase"] > 100

        def decode_submissions(position):
            tokens = engine.generate(PROMPT[:position], Sampling(), 5)
            next(tokens)
            driver.calls.clear()
            list(tokens)
            return driver.calls["vkQueueSubmit"]

        assert decode_submissions(513) > decode_submissions(32)  # attention has grown
    assert not driver.leaked


def test_timestamps_follow_the_waves_however_they_are_cut(driver, impatient):
    with open_as(False) as backend, closing(Engine(backend, TINY, 64)) as engine:
        engine.logits(PROMPT[:32], first=31)
        engine.runner.restore_rows(range(32))
        waves = engine.runner.waves("body", 32, 32, True)
        impatient()
        with closing(engine.runner.device.space.program(waves, stamp_every=2)) as timed:
            timed.run()
            driver.calls.clear()
            seconds = timed.timed_run()
    assert driver.calls["vkQueueSubmit"] > len(waves)
    assert driver.calls["vkCmdWriteTimestamp"] - 1 == len(seconds) == len(waves) // 2
    assert ((seconds > 0) & (seconds < 60)).all()


@pytest.mark.parametrize("is_discrete", [False, True])
def test_a_short_decode_step_costs_one_submission_and_one_wait(driver, is_discrete):
    with open_as(is_discrete) as backend, closing(Engine(backend, TINY, 64)) as engine:
        tokens = engine.generate(PROMPT[:1], Sampling(), 50)
        list(itertools.islice(tokens, 5))
        driver.calls.clear()
        list(itertools.islice(tokens, 20))
        assert driver.calls.pop("vkWaitForFences") >= 20  # a slow one is polled
        assert driver.calls == {"vkQueueSubmit": 20, "vkResetFences": 20}
