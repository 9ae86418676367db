"""The engine on the NumPy backend, against transformers."""

from typing import get_args

import numpy as np
import pytest
import torch

from tiny_models import VOCABULARY, oracle_logits, write_llama
from vkq.backends import open_backend
from vkq.backends.base import CacheShape, Sampling, Step
from vkq.backends.numpy.sampler import sample
from vkq.engine import Engine, perplexity
from vkq.errors import InputError
from vkq.graph.functions import UNARY
from vkq.graph.ops import Activation
from vkq.models import build_graph, open_checkpoint
from vkq.weights import float_cache

IDS = np.random.default_rng(0).integers(3, VOCABULARY, 150).tolist()
WARM = Sampling(temperature=1.0, repeat_penalty=1.5, seed=5)


def relative_l2(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.fixture(scope="module")
def graph(folder):
    return build_graph(open_checkpoint(folder))


@pytest.fixture(scope="module")
def wanted(folder):
    return oracle_logits(folder, IDS)


@pytest.fixture
def engine(graph):
    return Engine(open_backend("numpy"), graph, context=200)


@pytest.mark.parametrize("max_rows", [1, 33, 256])
@pytest.mark.parametrize("first", [0, 66, 149])
def test_logits_match_transformers_however_the_prompt_is_cut(engine, wanted, max_rows, first):
    engine.runner.max_rows = max_rows
    assert relative_l2(engine.logits(IDS, first), wanted[first:]) < 3e-3


def test_weights_beyond_the_cap_are_decoded_in_slices(graph, wanted, monkeypatch):
    monkeypatch.setenv("VKQ_NUMPY_CACHE_MB", "1")
    monkeypatch.setattr(float_cache, "SLICE_ELEMENTS", 1)
    engine = Engine(open_backend("numpy"), graph, context=200)
    assert relative_l2(engine.logits(IDS), wanted) < 3e-3
    assert 0 < sum(floats.nbytes for floats in engine.runner._weights._floats.values()) <= 1 << 20
    monkeypatch.setenv("VKQ_NUMPY_CACHE_MB", "lots")
    with pytest.raises(InputError, match="VKQ_NUMPY_CACHE_MB"):
        Engine(open_backend("numpy"), graph, context=200)


def test_activations_match_torch():
    x = torch.linspace(-20, 20, 401)
    functional = torch.nn.functional
    oracle = {
        "silu": functional.silu(x),
        "sigmoid": functional.sigmoid(x),
        "relu2": functional.relu(x) ** 2,
        "gelu_tanh": functional.gelu(x, approximate="tanh"),
    }
    for name in get_args(Activation):
        np.testing.assert_allclose(UNARY[name](x.numpy(), 1), oracle[name], rtol=1e-5, atol=1e-6)


def test_sequences_share_a_step_over_scattered_pages(graph, engine):
    prompts = [IDS[:126], IDS[80:150]]
    rows = [(token, s, at) for s, ids in enumerate(prompts) for at, token in enumerate(ids)]
    rows = np.random.default_rng(1).permutation(np.array(rows, np.int32))
    runner = open_backend("numpy").load(graph, CacheShape(2, 192, 6))
    runner.forward(Step(*rows.T, np.array([[5, 0, 3], [1, 4, 2]], np.int32)))
    last = [rows[:, 1:].tolist().index([s, len(ids) - 1]) for s, ids in enumerate(prompts)]
    samplings = [WARM, Sampling()]
    together = np.array(list(runner.generate(last, samplings, 6))).T.tolist()
    assert together == [
        list(engine.generate(*pair, 6)) for pair in zip(prompts, samplings, strict=True)
    ]


@pytest.mark.parametrize("sampling", [Sampling(), WARM])
def test_each_token_is_drawn_from_the_logits_before_it(engine, sampling):
    ids = IDS[:58] + list(engine.generate(IDS[:58], sampling, 12))
    logits = engine.logits(ids)
    assert ids[58:] == [sample(logits[n - 1], np.array(ids[:n]), sampling) for n in range(58, 70)]


def test_only_what_follows_the_cached_prefix_is_run(engine, monkeypatch):
    answer = list(engine.generate(IDS[:70], WARM, 5))
    starts, forward = [], engine.runner.forward

    def watched(step):
        starts.append(step.positions[0])
        forward(step)

    monkeypatch.setattr(engine.runner, "forward", watched)
    prompts = [(IDS[:70] + answer + IDS[:9], 74), (IDS[:30] + IDS[:9], 30), (IDS[:30], 29)]
    for prompt, reused in prompts:
        starts.clear()
        warm = list(engine.generate(prompt, WARM, 4))
        engine.reset()
        assert list(engine.generate(prompt, WARM, 4)) == warm
        assert (starts[0], starts[4]) == (reused, 0)


@pytest.mark.parametrize("sequences", [1, 2, 3])
def test_interleaved_generators_each_give_their_own_tokens(graph, sequences):
    engine = Engine(open_backend("numpy"), graph, context=200, sequences=sequences)
    calls = [(IDS[:60], WARM, 40), (IDS[:5] + IDS[90:], Sampling(), 40)]
    alone = [list(engine.generate(*call)) for call in calls]
    abandoned = engine.generate(IDS[7:20], WARM, 50)
    next(abandoned)
    pairs = []
    for pair in zip(*(engine.generate(*call) for call in calls), strict=True):
        pairs.append(pair)
        abandoned.close()
    assert np.array(pairs).T.tolist() == alone


def test_generation_ends_with_the_context(graph):
    engine = Engine(open_backend("numpy"), graph, context=64)
    assert len(list(engine.generate(IDS[:60], WARM, 99))) == 4
    assert list(engine.generate(IDS[:64], WARM, 99)) == []
    with pytest.raises(InputError, match="65.*64"):
        engine.generate(IDS[:65], WARM, 1)


@pytest.mark.parametrize("bos", [None, 0])
def test_perplexity_scores_the_second_half_of_each_chunk(engine, folder, bos):
    losses = []
    for chunk in (IDS[:40], IDS[40:80]):
        logits = oracle_logits(folder, chunk if bos is None else [bos, *chunk[1:]])
        losses += [-torch.tensor(logits[n - 1]).log_softmax(0)[chunk[n]] for n in range(21, 40)]
    result = perplexity.perplexity(engine, perplexity.split(IDS, 40, 2, bos))
    assert result.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    assert (result.chunks, result.scored_tokens) == (2, 38)
