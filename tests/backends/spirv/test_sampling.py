"""The sampling kernels against the NumPy sampler, on logits that the test supplies."""

from contextlib import closing

import numpy as np
import pytest

from vkq.backends.base import NOT_FINITE, CacheShape, Sampling, Step
from vkq.backends.numpy.sampler import adjusted, sample
from vkq.backends.vulkan.logical import LogicalDevice
from vkq.backends.vulkan.program import Program
from vkq.dispatch.adjustments import Adjustment
from vkq.engine import Engine
from vkq.engine.guide import Guide
from vkq.engine.request import Score
from vkq.errors import ModelError
from vkq.graph.builder import Builder
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection

VOCABULARY, WIDTH = 3001, 16
SETTINGS = [
    Sampling(),
    Sampling(repeat_penalty=3.0),
    Sampling(temperature=1.0),
    Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
    Sampling(temperature=5.0, top_k=3),
    Sampling(temperature=2.0, top_k=700, repeat_penalty=1.5),  # more than there are chunks
    Sampling(temperature=3.0, top_p=0.6),
    Sampling(temperature=3.0, top_p=1e-6),
    Sampling(temperature=3.0, top_k=10, top_p=0.7),
    Sampling(temperature=4.0, min_p=0.2, seed=2**32 - 1),
    Sampling(temperature=1.0, top_k=10**12, top_p=0.999, seed=7),
    Sampling(temperature=1.0, repeat_penalty=3e38),
    Sampling(repeat_penalty=1e-37),
]


def table_model(logits):
    """Token t gets column t % WIDTH of `logits`: its embedding stays one-hot past the norm."""
    table = np.eye(WIDTH, dtype=np.float16)[np.arange(VOCABULARY) % WIDTH]
    graph = Builder()
    x = graph.embed(Projection("table", DenseMatrix(table)), WIDTH)
    list(graph.layers(0))
    x = x.norm(np.full(WIDTH, WIDTH**-0.5, np.float32), 0.0)
    return graph.graph(x.matmul(Projection("head", DenseMatrix(logits))), 128)


def generate(backend, logits, settings, count, *adjust):
    """For each setting, token 0 and what follows it."""
    rows = np.arange(len(settings), dtype=np.int32)
    table = np.arange(2 * len(rows), dtype=np.int32).reshape(2, -1).T
    with closing(
        backend.load(table_model(logits), CacheShape(len(rows), 128, table.size))
    ) as runner:
        runner.forward(Step(rows * 0, rows, rows * 0, table))
        return np.array(
            [[0] * len(rows), *runner.generate(rows.tolist(), settings, count, *adjust)]
        ).T


@pytest.fixture(params=["portable", "dot", "cuda"])
def backend(request, open_vulkan):
    return (
        request.getfixturevalue("cuda") if request.param == "cuda" else open_vulkan(request.param)
    )


def test_every_filter_draws_the_same_tokens_as_numpy(backend):
    logits = np.random.default_rng(0).normal(-1, 3, (VOCABULARY, WIDTH)).astype(np.float16)
    for setting, tokens in zip(SETTINGS, generate(backend, logits, SETTINGS, 80), strict=True):
        wanted = [
            sample(logits[:, token % WIDTH].astype(np.float32), tokens[: position + 1], setting)
            for position, token in enumerate(tokens[:-1])
        ]
        assert tokens[1:].tolist() == wanted, setting


def random_adjustment(random):
    """From a mask that leaves one token to none at all. Some masks are shorter than the logits."""
    tokens = random.permutation(VOCABULARY)[: random.choice([0, 3, VOCABULARY])].astype(np.uint32)
    allowed = random.random(32 * random.choice([90, 94, 99])) < random.choice([0, 0.002, 0.5])
    allowed[random.integers(2000)] = True
    mask = np.packbits(allowed, bitorder="little").view(np.uint32)
    biases = random.normal(0, 4, len(tokens)).astype(np.float32)
    choices = [None, Adjustment(None, tokens, biases), *[Adjustment(mask, tokens, biases)] * 3]
    return choices[random.integers(len(choices))]


def test_masks_and_biases_give_the_same_tokens_as_numpy(backend):
    random, steps = np.random.default_rng(0), []
    logits = random.normal(-1, 3, (VOCABULARY, WIDTH)).astype(np.float16)

    def adjust():
        steps.append([random_adjustment(random) for _ in SETTINGS])
        return steps[-1]

    drawn = generate(backend, logits, SETTINGS, 10, adjust)
    for row, (setting, tokens) in enumerate(zip(SETTINGS, drawn, strict=True)):
        for position, step in enumerate(steps):
            own, token = (
                logits[:, tokens[position] % WIDTH].astype(np.float32),
                tokens[position + 1],
            )
            if step[row] is not None:
                own, mask = adjusted(own, step[row]), step[row].allowed
                assert mask is None or int(mask[token // 32]) >> int(token % 32) & 1
            assert token == sample(own, tokens[: position + 1], setting), setting


def test_a_mask_is_made_and_sent_while_the_logits_are_queued(open_vulkan, monkeypatch):
    events, start, wait = [], Program.start, Program.wait

    def noting(verb, method):
        def call(program, *given):
            draws = any(task.kernel == "sample" for wave in program.waves for task in wave)
            events.append(f"{verb} {'draw' if draws else 'logits'}")
            return method(program, *given)

        return call

    def adjust():
        events.append("mask")
        monkeypatch.setattr(LogicalDevice, "finish", lambda _: events.append("drain"))
        return [None]

    monkeypatch.setattr(Program, "start", noting("start", start))
    monkeypatch.setattr(Program, "wait", noting("wait", wait))
    generate(open_vulkan("dot"), np.ones((VOCABULARY, WIDTH), np.float16), [Sampling()], 3, adjust)
    step = ["mask", "start draw", "start logits", "wait logits", "wait draw"]
    assert events[events.index("mask") :] == 2 * step + step[:2] + step[3:]


def scored_requests(backend, logits):
    """A plain request, and scored ones whose sampling changes their logits."""
    with closing(Engine(backend, table_model(logits), 128, sequences=3)) as engine:
        prompt, guide = list(range(0, 2800, 40)), Guide(1, 1, {7: 30}, None)
        requests = [
            engine.request([1], SETTINGS[3], 6),
            engine.request(prompt, SETTINGS[5], 6, logprobs=20, score_prompt=True),
            engine.request([2], SETTINGS[1], 2, logprobs=1, guide=guide),
        ]
        engine.runner.logits = None  # none may leave the device
        for request in requests:
            engine.scheduler.add(request)
        while engine.step():
            pass
    return requests


def test_scores_are_those_of_the_logits_before_any_penalty(backend):
    logits = np.random.default_rng(1).normal(-1, 3, (VOCABULARY, WIDTH)).astype(np.float16)
    logits[[3, 4, 5, 700, 3000]] = 12  # ties, in one chunk and across several
    plain, echoed, guided = scored_requests(backend, logits)
    assert (plain.scores, len(echoed.scores), len(guided.scores)) == ({}, 75, 2)
    for request in (echoed, guided):
        for position, score in request.scores.items():
            before, token = request.tokens[position - 1 : position + 1]
            own = logits[:, before % WIDTH].astype(np.float32)
            wanted = Score.of(token, own, VOCABULARY)
            assert score.logprob == pytest.approx(wanted.logprob, abs=1e-4)
            np.testing.assert_allclose(
                score.likeliest, wanted.likeliest[: request.logprobs], atol=1e-4
            )
    logits[1234, 8] = np.nan  # after the prompt's second token
    assert isinstance(scored_requests(backend, logits)[1].error, ModelError)


def test_a_tie_goes_to_the_lowest_token(backend):
    logits = np.zeros((VOCABULARY, WIDTH), np.float16)
    logits[[2999, 300, 301]] = 1
    assert generate(backend, logits, [Sampling()], 1).tolist() == [[0, 300]]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_never_sampled(backend, bad):
    logits = np.ones((VOCABULARY, WIDTH), np.float16)
    logits[1234] = bad
    tokens = generate(backend, logits, [Sampling(), Sampling(temperature=1.0)], 2)
    assert (tokens[:, 1:] == NOT_FINITE).all()
    only_first = Adjustment(np.ones(1, np.uint32), np.zeros(0, np.uint32), np.zeros(0, np.float32))
    assert generate(backend, logits, [Sampling()], 1, lambda: [only_first])[0, 1] == NOT_FINITE
