"""The reference sampler."""

import math

import numpy as np
import pytest

from vkq.backends.base import NOT_FINITE, PENALTY_WINDOW, Sampling
from vkq.backends.numpy.sampler import sample

CHANCES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])


def draw(logits, history=(0,), **settings):
    return sample(np.array(logits, np.float32), np.array(history), Sampling(**settings))


def test_greedy_takes_the_first_of_equal_logits():
    assert draw([1, 3, 3, 2]) == 1


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 99}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.7}, {1, 3, 4}),
        ({"top_p": 0.0}, {1}),
        ({"top_k": 3, "top_p": 0.7}, {1, 3}),  # 0.65 of the 0.85 that top-k left
        ({"min_p": 0.2}, {1, 2, 3, 4}),
        ({"min_p": 1.0}, {1}),
    ],
)
def test_filters_come_before_the_temperature(settings, kept):
    drawn = {draw(np.log(CHANCES), temperature=50, seed=s, **settings) for s in range(150)}
    assert drawn == kept


def test_top_k_keeps_ties_together():
    assert {draw([2, 1, 1, 0], temperature=9, top_k=2, seed=s) for s in range(100)} == {0, 1, 2}


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_draws_follow_the_softmax(temperature):
    tokens = [draw(np.log(CHANCES), temperature=temperature, seed=s) for s in range(4000)]
    wanted = CHANCES ** (1 / temperature)
    assert np.bincount(tokens) / len(tokens) == pytest.approx(wanted / wanted.sum(), abs=0.025)


def test_noise_is_the_hash_that_devices_compute():
    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    logits = np.random.default_rng(0).normal(size=50)
    for seed, position in [(0, 0), (1, 7), (7, 1), (2**32 - 1, 300)]:
        hashes = [mix(mix(mix(seed) + position) + token) for token in range(50)]
        noise = [-math.log(-math.log(((h >> 9) + 0.5) / 2**23)) for h in hashes]
        wanted = np.argmax(logits / 3 + noise)
        assert draw(logits, [0] * (position + 1), temperature=3, seed=seed) == wanted


def test_the_penalty_applies_once_to_each_recent_token():
    assert draw([3, 2], [0], repeat_penalty=2) == 1
    assert draw([3, 1], [0, 0, 0], repeat_penalty=2) == 0
    assert draw([-2, -3], [0], repeat_penalty=2) == 1
    assert draw([3, 2, 0], [0] + [2] * (PENALTY_WINDOW - 1), repeat_penalty=2) == 1
    assert draw([3, 2, 0], [0] + [2] * PENALTY_WINDOW, repeat_penalty=2) == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_never_sampled(bad, temperature):
    assert draw([1, bad, 2], temperature=temperature) == NOT_FINITE
