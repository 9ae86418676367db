"""Where a model with recurrent state resumes. The toy runner checks every state that it reads."""

from toy_backend import continuation, scramble, toy_engine
from vkq.backends.base import Sampling

IDS = list(range(3, 400))


def answer(engine, prompt, count=20):
    """The finished request, whose tokens are checked."""
    request = engine.request(prompt, Sampling(), count, speculate=True)
    assert list(engine.stream(request)) == continuation(scramble, prompt, 0, count)
    return request


def test_the_next_turn_goes_on_from_the_answer():
    for count in 20, 21:  # the state ends in each slot of its pair
        engine = toy_engine(1, recurrent=True)
        first = answer(engine, IDS[:100], count)
        assert answer(engine, [*first.tokens, 1, 2]).cached == len(first.tokens) - 1


def test_a_stop_token_leaves_a_state_although_the_runner_was_a_step_ahead():
    engine = toy_engine(1, recurrent=True)
    stop = continuation(scramble, IDS[:100], 0, 6)[-1]
    first = engine.request(IDS[:100], Sampling(), 50, stop_ids=[stop])
    assert len(list(engine.stream(first))) == 6 and len(engine.runner.steps) == 2 + 6
    assert answer(engine, [*first.tokens, 1, 2]).cached == 105


def test_a_rewritten_last_turn_resumes_from_the_snapshot_near_each_prompts_end():
    engine = toy_engine(1, max_rows=512, recurrent=True)
    cached = [answer(engine, [*IDS[:length], 1, 2], 5).cached for length in (150, 220, 300)]
    assert cached == [0, 128, 192]
    assert engine.runner.restarts == 3  # a snapshot costs no step of its own


def test_a_prefix_that_two_prompts_shared_is_kept_for_later_ones():
    for sequences in 1, 3:
        engine = toy_engine(sequences, max_rows=512, recurrent=True)
        cached = [answer(engine, IDS[:140] + [own] * 200).cached for own in range(5)]
        assert cached == [0, 0, 128, 128, 128]


def test_an_edit_before_every_snapshot_starts_again():
    engine = toy_engine(1, recurrent=True)
    answer(engine, IDS[:200])
    assert answer(engine, [*IDS[:90], 1, *IDS[91:200]]).cached == 0


def test_steady_decoding_stays_inside_the_runner():
    engine = toy_engine(4, max_rows=1024, recurrent=True)
    for n in range(4):
        engine.scheduler.add(engine.request(IDS[n : n + 10], Sampling(), 100))
    while engine.step():
        pass
    assert engine.runner.restarts == 4 + 1


def test_several_answers_to_one_prompt_share_its_snapshots_beside_one_that_scores_it():
    engine, prompt = toy_engine(3, max_rows=512, recurrent=True), IDS[:200]
    requests = [
        engine.request(
            prompt, Sampling(seed=n), 9, logprobs=0 if n % 2 else None, score_prompt=n == 3
        )
        for n in range(6)
    ]
    for request in requests:
        engine.scheduler.add(request)
    while engine.step():
        pass
    assert [request.cached for request in requests] == [0, 128, 192, 0, 192, 192]
    assert sorted(requests[3].scores) == list(range(1, 209))
    for seed, request in enumerate(requests):
        assert request.tokens[200:] == continuation(scramble, prompt, seed, 9)
