"""Cycles of speculation on each backend: what is drafted, what is kept, and the state after it."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from running import IDS, NUMPY, graph_of, logits_in_steps
from tiny_drafters import oracle_drafts, write_with_mtp
from tiny_models import oracle_logits, write_model
from vkq.backends.base import CacheShape, Sampling, StateSlots, Step
from vkq.dispatch.speculation import Speculation
from vkq.engine import Engine
from vkq.graph.builder import Builder
from vkq.graph.graph import Drafter
from vkq.models import build_graph, build_mtp, open_checkpoint
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection

EVERYWHERE = pytest.mark.parametrize("backend", ["numpy", "vulkan", "cuda"], indirect=True)
CONTEXT = 200


@pytest.fixture
def backend(request):
    if request.param == "numpy":
        return NUMPY
    get = request.getfixturevalue
    return get("cuda") if request.param == "cuda" else get("open_vulkan")("dot")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    @cache
    def write(error):
        folder = write_with_mtp(tmp_path_factory.mktemp("mtp"), error, tokenizer=False)
        graph = build_graph(checkpoint := open_checkpoint(folder))
        return folder, replace(graph, drafter=build_mtp(checkpoint, graph))

    return write


def answer(engine, prompt, count, sampling=Sampling(), **settings):  # noqa: B008
    request = engine.request(prompt, sampling, count, speculate=True, repeatable=True, **settings)
    list(engine.stream(request))
    return request


def three_drafts(engine):
    """Each size of cycle has kernels of its own, which are slow to compile here."""
    engine.scheduler._cycles.choose = lambda odds, position, room, _: 3 * (room > 3)
    return closing(engine)


def margins(logits, request, first):
    """How far each new token's logit is below the largest."""
    rows = logits[first - 1 : -1]
    return rows.max(1) - rows[np.arange(len(rows)), request.tokens[first:]]


@EVERYWHERE
def test_an_mtp_head_drafts_what_transformers_layers_do(backend, qwen):
    (folder, graph), table = qwen(1.0), np.arange(4, dtype=np.int32)[None]
    ids, rows = np.array(IDS[:63], np.int32), np.arange(63, dtype=np.int32)
    with closing(backend.load(graph, CacheShape.for_engine(1, CONTEXT))) as runner:
        runner.forward(Step(ids[:62], 0 * rows[:62], rows[:62], table, {0: StateSlots(0, 0, 1)}))
        step = Step(ids[62:], 0 * rows[62:], rows[62:], table, {0: StateSlots(0, 1, 0)})
        with closing(runner.speculate(Speculation(step, 3, Sampling(), end=65))) as cycles:
            next(cycles)
        if backend is NUMPY:
            history = runner._tokens
        else:
            lowering = runner.device.lowering
            history = lowering.memory.read(lowering.history).view(np.int32)
    assert history[63:66].tolist() == oracle_drafts(folder, IDS[:63], 3)


@EVERYWHERE
def test_a_head_that_is_right_by_construction_has_its_drafts_accepted(backend, qwen):
    with three_drafts(Engine(backend, qwen(0.0)[1], CONTEXT)) as engine:
        for sampling in Sampling(), Sampling(0.9, 40, 0.95, 0.05, 1.3, seed=7):
            request = answer(engine, IDS[:50], 33, sampling)
            assert request.accepted == request.drafted == 24
            assert len(set(request.tokens[50:])) > 10


@EVERYWHERE
def test_recurrent_state_resumes_at_the_last_accepted_token(backend, qwen):
    """A turn ends inside a cycle, by its length or by a stop token. The next goes on from it."""
    (folder, graph), prompt, requests = qwen(0.06), IDS[:50], []
    last = 12 if backend.name == "cuda" else 99  # the emulator is slow
    with three_drafts(Engine(backend, graph, CONTEXT)) as engine:
        for count, stops in [(30, ()), (19, ()), (50, range(0, 300, 40)), (last, ())]:
            request = answer(engine, prompt, count, stop_ids=stops)
            assert request.cached == (len(prompt) - 1 if requests else 0)
            requests.append((request, len(prompt)))
            prompt = request.tokens.copy()
        scheduler = engine.scheduler
        assert 0.2 * scheduler.drafted < scheduler.accepted < 0.8 * scheduler.drafted
    assert requests[2][0].tokens[-1] % 40 == 0
    assert margins(oracle_logits(folder, prompt), request, 50).max() < 0.02


@pytest.mark.parametrize("backend", ["numpy", "vulkan"], indirect=True)
def test_drafts_of_the_host_cut_recurrent_state_back_in_either_microbatch(backend, qwen):
    folder, graph = qwen(1.0)
    with closing(Engine(backend, replace(graph, drafter=None), CONTEXT)) as engine:
        wanted = IDS[:50] + list(engine.generate(IDS[:50], Sampling(), 60))
        flawed = [token ^ (n in (54, 66, 99)) for n, token in enumerate(wanted)]
        request = engine.request(IDS[:50], Sampling(), 60, speculate=True)
        request.lookup.follow = lambda: True
        policy = engine.scheduler._drafts
        policy.stepped(1.0)
        policy.best_draft = lambda _, room, __: flawed[len(request.tokens) :][: 15 * (room > 15)]
        list(engine.stream(request))
    assert request.tokens == wanted
    assert (request.drafted, request.accepted) == (60, 3 + 11 + 15 + 15)
    assert margins(oracle_logits(folder, wanted), request, 50).max() < 0.02


def test_joins_cancellations_and_stolen_slots_change_no_token(qwen):
    rng, graph, requests = np.random.default_rng(0), qwen(0.06)[1], []
    with closing(Engine(NUMPY, graph, CONTEXT, sequences=2, drafting="always")) as engine:
        for turn in range(14):
            prompt = requests[rng.integers(max(turn - 3, 0), turn)][0].tokens if turn else IDS[:90]
            prompt = prompt[: rng.choice([70, len(prompt) - 3, len(prompt)])][:180]
            prompt += IDS[300 + turn : 303 + turn]
            stops = range(0, 300, 30)  # more than a device knows of
            request = engine.request(prompt, Sampling(), 24, stops, speculate=True, repeatable=True)
            request.pause_at = len(prompt) + rng.choice([4, 99, 99])
            requests.append((request, len(prompt)))
            engine.scheduler.add(request)
            for _ in range(rng.choice([3, 10, 24])):
                engine.step()
            if turn % 5 == 4:
                requests[rng.integers(turn)][0].cancel()
        for request, _ in requests:
            request.pause_at = 999
        while engine.step():
            pass
        assert engine.scheduler.drafted > engine.scheduler.accepted > 20
    plain = replace(graph, drafter=None)
    for request, first in requests:
        logits = logits_in_steps(NUMPY, plain, request.tokens, [len(request.tokens)])
        assert margins(logits, request, first).max(initial=0) < 0.02


@pytest.mark.parametrize(
    ("backend", "model_type", "kv_bits"),
    [("numpy", "qwen3_5_text", 16), ("numpy", "gpt2", 16), ("vulkan", "mistral", 8)],
    indirect=["backend"],
)
def test_a_model_that_drafts_for_itself_is_right(backend, model_type, kv_bits, tmp_path):
    folder = write_model(tmp_path, model_type, tokenizer=False, max_position_embeddings=2048)
    graph = replace(graph_of(folder), drafter=Drafter(graph_of(folder)))
    with three_drafts(Engine(backend, graph, 2048, kv_bits=kv_bits)) as engine:
        request = answer(engine, IDS[:50], 25, Sampling(0.9, seed=3))
    assert request.accepted == request.drafted == 18


def chain(seed, noise=0.0):
    """A model of 4 tokens, whose logits are one table's row for each of the last two tokens."""
    tables = np.random.default_rng(0).normal(0, 0.7, (2, 4, 4))
    tables = (tables + np.random.default_rng(seed).normal(0, noise, tables.shape)).astype("f2")
    rows = np.zeros((4, 64), np.float16)
    rows[:, :8] = np.c_[tables[0], tables[1]]
    taps = np.zeros((2, 64), np.float32)
    taps[0, :4] = taps[1, 4:8] = 1
    head, g = np.tile(np.eye(4, dtype=np.float16), 16), Builder()
    x = g.embed(Projection("table", DenseMatrix(rows)), 64)
    for _ in g.layers(1):
        x = x.convolve(taps)
    logits = tables[0].astype(float)[:, None] + tables[1]
    return g.graph(x.matmul(Projection("head", DenseMatrix(head))), 1 << 13), logits


def chi_square(tokens, logits, temperature):
    counts = np.zeros((4, 4, 4))
    np.add.at(counts, (tokens[:-2], tokens[1:-1], tokens[2:]), 1)
    odds = np.exp(logits / temperature)
    expected = odds / odds.sum(2, keepdims=True) * counts.sum(2, keepdims=True)
    return (np.square(counts - expected) / expected).sum()


@EVERYWHERE
def test_sampled_tokens_keep_the_models_distribution_and_not_the_drafters(backend):
    """With 48 degrees of freedom, one true sample in a thousand is above 84."""
    (graph, logits), (small, its_logits) = chain(0), chain(1, noise=0.5)
    count, sampling = 3000 if backend is NUMPY else 600, Sampling(1.3, seed=11)
    with three_drafts(Engine(backend, replace(graph, drafter=Drafter(small)), 4096)) as engine:
        request = answer(engine, [0, 1], count, sampling)
        assert request.tokens[2:202] == list(engine.generate([0, 1], sampling, 200))
    assert 0.3 * request.drafted < request.accepted < 0.8 * request.drafted
    assert chi_square(request.tokens, logits, 1.3) < 84
    assert chi_square(request.tokens, its_logits, 1.3) > 120


@EVERYWHERE
def test_a_drafters_own_state_goes_from_draft_to_draft(backend):
    graph = replace(chain(0)[0], drafter=Drafter(chain(0)[0]))
    with three_drafts(Engine(backend, graph, 4096)) as engine:
        request = answer(engine, [0, 1], 41, Sampling(1.3, seed=11))
    assert request.accepted == request.drafted == 30


@pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)
def test_the_host_only_starts_each_cycle_and_waits_for_the_one_before(backend, monkeypatch):
    graph, calls = replace(chain(0)[0], drafter=Drafter(chain(1, noise=0.5)[0])), []
    with three_drafts(Engine(backend, graph, 4096)) as engine:
        request = engine.request([0, 1], Sampling(1.3), 99, speculate=True)
        engine.scheduler.add(request)
        for _ in range(3):
            engine.step()
        program, memory = next(iter(engine.runner._programs.values())), engine.runner._memory
        for owner, name in (
            (program, "start"),
            (program, "wait"),
            (memory, "write"),
            (memory, "read"),
        ):

            def noted(*arguments, name=name, call=getattr(type(owner), name)):  # noqa: B008
                calls.append(name)
                return call(*arguments)

            monkeypatch.setattr(type(owner), name, noted)
        for _ in range(10):
            engine.step()
        assert calls == ["start", "wait"] * 10 and request.drafted == 36
