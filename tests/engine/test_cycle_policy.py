"""An MTP head or a draft model drafts while that pays, and under a seed whatever it costs."""

import numpy as np
import pytest

from vkq.engine.cycle_policy import CyclePolicy, Odds

COSTS = {  # of a cycle of so many drafts, in plain steps
    "bound by memory": lambda drafts: 1 + drafts / 6,
    "bound by arithmetic": lambda drafts: 1 + 1.1 * drafts,
    "costly to start": lambda drafts: 2.5 + drafts / 10 if drafts else 1,
}


def decode(policy, cost, chance, count=2000, repeatable=False):
    """The speed-up, and each cycle's drafts. A change of size wastes the cycle that was ahead."""
    rng, odds, made, time, chosen = np.random.default_rng(0), Odds(), 0, 0.0, [0]
    while made < count:
        drafts = policy.choose(odds, 100, 16, repeatable)
        if drafts == chosen[-1]:
            policy.took(100, drafts, cost(drafts))
        else:
            time += cost(chosen[-1])
        accepted = min(rng.geometric(1 - chance) - 1, drafts)
        odds.score(drafts, accepted)
        made, time = made + accepted + 1, time + cost(drafts)
        chosen.append(drafts)
    return made / time, chosen


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("chance", [0, 0.2, 0.5, 0.7, 0.85, 0.99])
def test_the_speed_is_near_that_of_the_best_size_and_of_plain_steps(cost, chance):
    best = max(sum(chance**n for n in range(k + 1)) / COSTS[cost](k) for k in (0, 1, 3, 7))
    gain, _ = decode(CyclePolicy(0.05, always=False), COSTS[cost], chance)
    assert gain > max(0.88 * best, 0.96)


def test_drafts_are_tried_again_after_a_slow_spell():
    policy = CyclePolicy(0.05, always=False)
    assert decode(policy, COSTS["bound by arithmetic"], 0.85)[1].count(0) > 1900
    assert decode(policy, COSTS["bound by memory"], 0.85, 4000)[0] > 1.8


def test_a_drafter_that_was_asked_for_drafts_even_at_a_loss():
    _, chosen = decode(CyclePolicy(0.05, always=True), COSTS["bound by arithmetic"], 0.2)
    assert set(chosen[50:]) == {1}


def test_under_a_seed_the_text_alone_decides():
    def choices(cost, chance):
        policy = CyclePolicy(0.05, always=False)
        decode(policy, cost, 0.5)
        return decode(policy, cost, chance, repeatable=True)[1]

    first, *others = (choices(cost, 0.85) for cost in COSTS.values())
    assert all(own == first for own in others) and first.count(0) < 50
    assert choices(COSTS["bound by memory"], 0.1).count(0) > 1900
