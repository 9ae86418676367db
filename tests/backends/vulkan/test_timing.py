"""The timing of a device's choices on first use. Clocks are made up, so no test depends on one."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from environment import ON_GPU
from vkq.backends import vulkan
from vkq.backends.numpy.backend import NumpyBackend
from vkq.backends.spirv.tuned import TunedConfigs
from vkq.backends.vulkan import self_test, timed_choices, timing
from vkq.backends.vulkan.choices import Choices, as_used
from vkq.backends.vulkan.tolerance import is_close
from vkq.backends.vulkan.trial import Trial, cases_for
from vkq.cli import main
from vkq.errors import DeviceLostError
from vkq.tools import storage

pytestmark = pytest.mark.skipif(ON_GPU, reason="the choices are those that lavapipe offers")


def name_of(physical):
    family = physical.capabilities.family
    product = "popcount" if family.popcount_planes else "signed" if family.signed_dot else "mixed"
    return product + " matrix" * ("matrix" in physical.capabilities.tiers)


@pytest.fixture
def device(monkeypatch, tmp_path):
    """`seconds` has each contender's four times, by `name_of`. Opening one takes `compiling`."""
    made_up = SimpleNamespace(now=0.0, compiling=0.5, seconds={}, opened=[], live=0, wrong=())

    class MadeUpTrial:
        def __init__(self, physical, cases):
            self.name = name_of(physical)
            made_up.opened.append(self.name)
            made_up.now += made_up.compiling
            if isinstance(error := made_up.seconds.get(self.name), BaseException):
                raise error
            made_up.live += 1
            self.results = [np.ones((1, 4)) + (self.name in made_up.wrong)] * len(cases)

        def seconds(self, case):
            made_up.now += 0.004
            return made_up.seconds.get(self.name, [1] * 4)[case]

        def close(self):
            made_up.live -= 1

    monkeypatch.setenv("VKQ_CACHE", str(tmp_path))
    monkeypatch.setenv("VKQ_TIMING", "1")
    monkeypatch.setattr(timing, "Trial", MadeUpTrial)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: made_up.now))
    yield made_up
    assert not made_up.live


def used(**options):
    with closing(vulkan.open_backend(**options)) as backend:
        return name_of(backend.physical)


def fail_self_test(monkeypatch, name):
    def examine(physical):
        return self_test.Verdict(physical.capabilities, "fault" * (name_of(physical) == name))

    monkeypatch.delenv("VKQ_SELF_TEST")
    monkeypatch.setattr(self_test, "examine", examine)


def test_winners_add_up_and_are_timed_only_once(device, tmp_path):
    device.seconds = {"mixed matrix": [1, 1, 0.5, 0.5], "signed matrix": [0.8, 0.8, 0.5, 0.5]}
    assert used() == used() == "signed matrix"
    assert device.opened == ["mixed", "mixed matrix", "popcount matrix", "signed matrix"]
    assert "matrix" in vulkan.devices()[0].tiers
    (path,) = tmp_path.glob("checked/*")
    assert path in [one for entry in storage.entries() for one in entry.paths]
    for damage in "", "[]", json.dumps({"choices": {"subgroup": 3}, "lines": []}):
        path.write_text(damage)
        assert timed_choices.remembered(vulkan.find_device()) is None


@pytest.mark.parametrize(
    "seconds",
    [[0.93] * 4, [0.2, 0.2, 1, 1.1], [0.9, 1, 0.9, 1], DeviceLostError("lost")],
    ids=["a small gain", "a loss elsewhere", "a gain at one width", "a lost device"],
)
def test_the_default_stays_unless_it_is_clearly_beaten(device, seconds):
    device.seconds = {"popcount": seconds}
    assert used() == "mixed" and "popcount" in device.opened


def test_noise_from_other_work_makes_no_winner():
    """Each run is slowed up to fivefold, with a chance of one in two."""
    rng = np.random.default_rng(0)
    seconds = 1 + rng.uniform(0, 4, (2000, 2, 5, 4)) * (rng.random((2000, 2, 5, 4)) < 0.5)
    assert not any(timing.is_clearly_faster(1.05 * a, b) for a, b in seconds)
    assert timing.is_clearly_faster(np.full((5, 4), 0.85), seconds[0, 0])


def test_a_fast_choice_that_is_wrong_or_fails_the_self_test_is_not_taken(device, monkeypatch):
    device.seconds, device.wrong = {"popcount": [0.1] * 4, "signed": [0.5] * 4}, ["popcount"]

    fail_self_test(monkeypatch, "signed")
    assert used() == "mixed"
    lines = timed_choices.remembered(vulkan.find_device()).lines
    assert "product popcount: gives wrong results" in lines
    assert lines[-1] == "nothing is chosen, since fault"


def test_untested_winners_give_way_to_the_defaults_if_they_fail_later(device, monkeypatch, caplog):
    device.seconds = {"signed": [0.5] * 4}
    assert used() == "signed"
    fail_self_test(monkeypatch, "signed")
    assert used() == "mixed" and not caplog.messages


def test_the_check_tests_the_winners_afresh(device, monkeypatch):
    device.seconds = {"signed": [0.5] * 4}
    fail_self_test(monkeypatch, "signed")
    monkeypatch.setattr(self_test, "remembered", lambda p: self_test.Verdict(p.capabilities))
    assert timed_choices.afresh(vulkan.find_device()).choices == Choices()


def test_each_queue_has_a_verdict_of_its_own():
    found = vulkan.find_device()
    assert self_test.result_path(found) != self_test.result_path(replace(found, queue_family=9))


def test_first_use_keeps_to_its_time_and_the_check_times_the_rest(device, monkeypatch):
    device.compiling, device.seconds = 1.8, {"signed": [0.5] * 4}
    assert used() == "mixed" and device.opened == ["mixed", "mixed matrix"]
    assert device.now < timed_choices.FIRST_USE_SECONDS

    monkeypatch.setattr(vulkan, "report", lambda physical: ([], None))
    done = CliRunner().invoke(main, ["devices", "--check", "--device", "llvm"])
    assert "product signed_dot: decode 2.00 and prefill 2.00 times as fast, chosen" in done.stdout
    assert "decode, binary 1536x576: " in done.stdout and "% of that" in done.stdout
    assert used() == "signed"


def test_explicit_options_win_and_a_cpu_is_not_timed_unasked(device, monkeypatch):
    device.seconds = {"signed": [0.5] * 4}
    assert used() == "signed"
    assert used(profile="dot") == used(choices=Choices()) == "mixed"
    for setting in "0", "":
        monkeypatch.setenv("VKQ_TIMING", setting)
        assert used() == "mixed"
    cpu = vulkan.find_device()
    gpu = replace(cpu, capabilities=replace(cpu.capabilities, is_gpu=True))
    assert not timed_choices.is_timed(gpu)
    monkeypatch.delenv("VKQ_SELF_TEST")
    assert timed_choices.is_timed(gpu) and not timed_choices.is_timed(cpu)


def test_what_tuning_relies_on_is_not_changed(device, monkeypatch):
    device.seconds = {"mixed matrix": [0.5] * 4}
    monkeypatch.setattr(TunedConfigs, "is_empty", False)
    assert used() == "mixed" and "mixed matrix" not in device.opened


def test_of_several_that_start_at_once_one_does_the_timing(device):
    device.seconds, found = {"signed": [0.5] * 4}, vulkan.find_device()
    with ThreadPoolExecutor(4) as pool:
        timings = list(pool.map(timed_choices.on_first_use, [found] * 4))
    assert {one.choices for one in timings} == {Choices("signed_dot")}
    assert device.opened.count("mixed") == 1


def test_timing_is_tried_again_after_ctrl_c_but_not_after_a_crash(device, monkeypatch, tmp_path):
    device.seconds, left = {"popcount": KeyboardInterrupt()}, []
    real = timing.cases_for
    monkeypatch.setattr(
        timing, "cases_for", lambda p: left.extend(tmp_path.glob("*/*.json")) or real(p)
    )
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            used()
    left[0].touch()  # as a process that died there would have left it
    assert used() == "mixed" and device.opened.count("popcount") == 2


def test_nothing_is_timed_where_nothing_can_be_kept(device, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VKQ_CACHE", str(tmp_path / "file"))
    assert used() == "mixed" and not device.opened


def test_a_real_trial_computes_its_cases(driver):
    physical = as_used(vulkan.find_device(), None)
    cases = cases_for(physical)
    with closing(Trial(physical, cases)) as trial:
        for index, (case, got) in enumerate(zip(cases, trial.results, strict=True)):
            assert is_close(got, NumpyBackend().project(case.x[: len(got)], case.projection))
            submitted = driver.calls["vkQueueSubmit"]
            assert trial.seconds(index) > 0 and driver.calls["vkQueueSubmit"] > submitted
    assert not driver.leaked
