"""The pages of the KV cache, and the choice of a slot for a prompt."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vkq.backends.base import PAGE, CacheShape
from vkq.engine.pages import Pages
from vkq.engine.slots import Slots

SHAPE = CacheShape(sequences=3, context=4 * PAGE - 5, pages=12)
SEQUENCES = st.integers(0, SHAPE.sequences - 1)


@given(st.lists(st.tuples(SEQUENCES, SEQUENCES, st.integers(0, SHAPE.context)), max_size=30))
def test_writing_after_a_restart_disturbs_no_other_sequence(calls):
    pages, memory = Pages(SHAPE), np.zeros(SHAPE.pages * PAGE, int)
    positions = np.arange(SHAPE.context)
    wanted = np.zeros((SHAPE.sequences, SHAPE.context), int)
    for mark, (sequence, source, length) in enumerate(calls, 1):
        before = pages.table, pages.table.copy()
        kept = pages.restart(sequence, source, length)
        assert kept in (length, length // PAGE * PAGE)
        np.testing.assert_array_equal(*before)  # a runner may still hold it
        places = pages.table[:, positions // PAGE] * PAGE + positions % PAGE
        wanted[sequence, :kept] = wanted[source, :kept]
        memory[places[sequence, kept:]] = wanted[sequence, kept:] = mark
        np.testing.assert_array_equal(memory[places], wanted)


def serve(slots, tokens, busy=()):
    slot = slots.take(tokens, busy)
    reused, slot.length = slot.length, len(tokens)
    return slot, reused


def test_conversations_with_one_system_prompt_each_keep_their_cache():
    slots, system = Slots(SHAPE), list(range(70))
    talks = [system + [100 + n] * 40 for n in range(3)]
    assert [serve(slots, talk)[1] for talk in talks] == [0, 64, 64]
    assert [serve(slots, [*talk, 7, 8])[1] for talk in talks] == [110] * 3


def test_a_new_prompt_replaces_the_stalest_and_never_a_busy_one():
    slots = Slots(SHAPE)
    first, second, third = (serve(slots, [n] * 100)[0] for n in range(3))
    assert serve(slots, [0] * 120) == (first, 100)
    assert serve(slots, [5] * 100) == (second, 0)
    assert serve(slots, [2] * 100, busy=[third]) == (first, 64)
