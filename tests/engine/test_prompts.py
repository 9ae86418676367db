"""How prompts in prefill share the device with each other, and with answers."""

import pytest

from toy_backend import continuation, scramble, toy_engine
from vkq.backends.base import Sampling
from vkq.engine.guide import Guide
from vkq.errors import InputError

LONG = list(range(900))
pytestmark = pytest.mark.parametrize("recurrent", [False, True])


def add(engine, prompt, count=1, **options):
    request = engine.request(prompt, Sampling(), count, **options)
    engine.scheduler.add(request)
    return request


def steps_until_done(engine, request):
    return next(n for n in range(1, 2000) if engine.step() and request.done)


def test_a_short_prompt_is_served_between_the_chunks_of_a_long_one(recurrent):
    engine = toy_engine(4, context=1000, recurrent=recurrent)
    long = add(engine, LONG)
    engine.step()
    sharing, short = add(engine, [*LONG[:640], 1, 2]), add(engine, [7, 8])
    assert steps_until_done(engine, short) <= 2
    while engine.step():
        pass
    assert recurrent or sharing.cached == 640  # it waited for the pages, and held nobody up
    for request in (long, sharing, short):
        assert request.tokens[-1:] == continuation(scramble, request.tokens[:-1], 0, 1)


def test_short_prompts_cannot_starve_a_long_one(recurrent):
    engine = toy_engine(2, context=1000, recurrent=recurrent)
    long = add(engine, LONG)
    for token in range(200):
        add(engine, [token + 1, 1])
    assert steps_until_done(engine, long) < 40


def test_a_prompt_is_scored_in_chunks_while_others_decode(recurrent):
    engine = toy_engine(2, context=1000, recurrent=recurrent)
    other = add(engine, [1], 500)
    engine.step()
    scored = add(engine, LONG[:100], logprobs=0, score_prompt=True)
    steps_until_done(engine, scored)
    assert sorted(scored.scores) == list(range(1, 101))
    assert other.tokens[1:] == continuation(scramble, [1], 0, len(other.tokens) - 1)
    assert len(other.tokens) > 4


def test_a_grammar_that_fails_spares_the_rest_of_its_batch(recurrent):
    class Failing:
        def allowed(self, new_tokens):
            if new_tokens:
                raise InputError("too complex")

    engine = toy_engine(2, recurrent=recurrent)
    other, failing = add(engine, [1], 9), add(engine, [2], 9, guide=Guide(0, 0, {5: 1}, Failing()))
    steps_until_done(engine, other)
    assert (failing.tokens, str(failing.error)) == ([2, 5], "too complex")
    assert other.tokens[1:] == continuation(scramble, [1], 0, 9)
