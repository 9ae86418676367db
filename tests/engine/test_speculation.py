"""Prompt lookup: the same tokens, and drafts only where they pay."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from tiny_models import VOCABULARY, write_llama
from toy_backend import continuation, scramble, toy_engine
from vkq.backends import open_backend
from vkq.backends.base import Sampling
from vkq.engine import Engine
from vkq.engine.speculation import DraftPolicy, Lookup
from vkq.models import build_graph, open_checkpoint

PROMPT = np.random.default_rng(0).integers(3, VOCABULARY, 200).tolist()
COSTS = {  # the time of a step of so many rows, in steps of one row
    "bound by memory": lambda rows: 1 + (rows - 1) / 8,
    "bound by arithmetic": lambda rows: rows,
    "worse than plain steps": lambda rows: 1 if rows == 1 else 4 + rows,
}


def copies(one_miss_in):
    def rule(history, seed):
        own = scramble(history, seed)
        return history[-len(PROMPT)] if own % one_miss_in else own

    return rule


def speed_up(rule, cost, count=1000, engine=None):
    engine = engine or toy_engine(1, rule, cost, context=2000)
    wanted, times = continuation(rule, PROMPT, 0, count), []
    list(engine.generate(PROMPT, Sampling(), 1))
    for speculate in (False, True):
        start = engine.runner.now
        request = engine.request(PROMPT, Sampling(), count, speculate=speculate)
        assert list(engine.stream(request)) == wanted
        times.append(engine.runner.now - start)
    return times[0] / times[1], engine


def test_copying_is_faster_where_rows_are_cheap():
    gain, engine = speed_up(copies(40), COSTS["bound by memory"])
    assert gain > 2
    assert engine.scheduler.drafted > engine.scheduler.accepted > 700


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("one_miss_in", [1, 2, 4, 8, 40])
def test_little_is_lost_on_any_device_with_any_text(cost, one_miss_in):
    _, engine = speed_up(copies(one_miss_in), COSTS[cost], 300)  # it learns the device once
    assert speed_up(copies(one_miss_in), COSTS[cost], engine=engine)[0] > 0.97


def test_time_spent_compiling_is_not_a_cost(monkeypatch):
    engine, seen = toy_engine(1, copies(40), context=2000), set()
    del engine.scheduler.clock
    monkeypatch.setattr(
        "vkq.engine.scheduler.time", SimpleNamespace(perf_counter=lambda: runner.now)
    )
    runner = engine.runner

    def cost(rows):
        compiling = 0 if rows in seen else 1000
        seen.add(rows)
        runner.setup_seconds += compiling
        return 1 + compiling

    runner.cost = cost
    start = engine.scheduler.clock()
    list(engine.stream(engine.request(PROMPT, Sampling(), 300, speculate=True)))
    assert 16 in seen and engine.scheduler.clock() - start < 150


def test_drafts_are_tried_again_after_a_slow_spell():
    gain, engine = speed_up(copies(40), lambda rows: 1 if rows == 1 else 8, 300)
    assert gain < 1
    engine.runner.cost = lambda rows: min(rows, 2)
    assert max(speed_up(copies(40), None, engine=engine)[0] for _ in range(3)) > 2


def test_an_end_token_inside_a_draft_ends_the_answer():
    engine = toy_engine(1, lambda history, seed: history[-len(PROMPT)])
    last = next(token for token in PROMPT[40:] if token not in PROMPT[:40])
    request = engine.request(PROMPT, Sampling(), 150, stop_ids={last}, speculate=True)
    assert list(engine.stream(request)) == PROMPT[: PROMPT.index(last) + 1]
    assert engine.scheduler.accepted > 20


def test_a_draft_continues_the_latest_match_and_repeats_a_loop():
    tokens = [1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 8, 9, 1, 2]
    lookup = Lookup(tokens)
    assert not lookup.follow()
    tokens.append(3)
    assert lookup.follow() and lookup.draft(3) == [6, 7, 8]
    tokens += [0, 5, 0, 5, 0]
    assert lookup.follow() and lookup.draft(5) == [5, 0, 5, 0, 5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", ["numpy", "vulkan"])
def test_a_devices_own_sampler_verifies_drafts(name, folder, open_vulkan, monkeypatch):
    """The drafts are the known answer with mistakes in it, and they cross into a second page."""
    backend = open_vulkan("dot") if name == "vulkan" else open_backend(name)
    with closing(Engine(backend, build_graph(open_checkpoint(folder)), 128)) as engine:
        for sampling in (Sampling(), Sampling(0.9, 40, 0.95, 0.05, 1.3, seed=7)):
            wanted = list(engine.generate(PROMPT[:50], sampling, 40))
            flawed = [0] * 50 + [token ^ (n % 11 == 10) for n, token in enumerate(wanted)]
            request = engine.request(PROMPT[:50], sampling, 40, speculate=True)

            def draft(costs, lookup, room, steady, flawed=flawed, tokens=request.tokens):
                return flawed[len(tokens) :][:7] if len(tokens) > 54 and room >= 8 else []

            monkeypatch.setattr(Lookup, "follow", lambda lookup: True)
            monkeypatch.setattr(DraftPolicy, "best_draft", draft)
            assert list(engine.stream(request)) == wanted
        assert engine.scheduler.drafted > engine.scheduler.accepted > 40


def test_under_a_seed_the_same_is_drafted_whatever_it_costs():
    rule, steps = copies(8), []
    for cost in COSTS.values():
        engine = toy_engine(1, rule, cost, context=600)
        for _ in range(2):  # the second finds its prompt cached, and the device timed
            request = engine.request(PROMPT, Sampling(), 300, speculate=True, repeatable=True)
            engine.runner.steps.clear()
            assert list(engine.stream(request)) == continuation(rule, PROMPT, 0, 300)
            runs = (step.positions.tolist() for step in engine.runner.steps)
            steps.append([run for run in runs if len(run) > 1 and run[0] >= len(PROMPT)])
            speed_up(rule, cost, 100, engine)
    assert len(steps[0]) > 10 and all(own == steps[0] for own in steps)
