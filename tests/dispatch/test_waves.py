"""Waves and the memory plan, on random graphs of reads and writes."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vkq.dispatch.arena import plan_scratch
from vkq.dispatch.tasks import Buffer, Range, Task, scratch
from vkq.dispatch.waves import schedule


def task(source, result):
    return Task("copy", {}, (1, 1, 1), {}, (source,), (result,))


def run(tasks, memory):
    for number, one in tasks:
        (source,), (result,) = one.reads, one.writes
        memory(result)[:] = hash((number, *memory(source).tolist())) % 2**31


@given(
    st.lists(st.tuples(*[st.integers(0, 2), st.integers(0, 6), st.integers(1, 4)] * 2)),
    st.randoms(),
)
def test_any_order_within_a_wave_gives_the_serial_result(spans, random):
    buffers = [Buffer(10, place=index) for index in range(3)]
    tasks = [task(Range(buffers[a], b, c), Range(buffers[d], e, f)) for a, b, c, d, e, f in spans]
    shuffled = [one for wave in schedule(tasks) for one in random.sample(wave, len(wave))]
    results = []
    for order in tasks, shuffled:
        data = np.arange(30).reshape(3, 10)
        numbered = [(tasks.index(one), one) for one in order]
        run(numbered, lambda at, data=data: data[at.buffer.place, at.offset : at.offset + at.size])
        results.append(data)
    np.testing.assert_array_equal(*results)


def test_only_hazards_cost_a_barrier():
    shared, out = Buffer(8).whole(), Buffer(8).whole()
    left, right = task(shared, out.part(0, 4)), task(shared, out.part(4, 4))
    reader, overwriter = task(out, scratch(4)), task(scratch(4), shared)
    tasks = [left, right, reader, overwriter]
    assert schedule(tasks) == [[left, right], [reader, overwriter]]
    assert schedule(tasks, serial=True) == [[one] for one in tasks]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 900)), min_size=1))
def test_scratch_is_never_shared_by_buffers_that_are_alive_together(links):
    values, tasks = [Buffer(4, place="input").whole()], []
    for parent, size in links:
        values.append(scratch(size))
        tasks.append(task(values[parent % (len(values) - 1)], values[-1]))
    waves = schedule(tasks)
    offsets, total = plan_scratch(waves, 256)
    lives = {buffer: [] for buffer in offsets}
    for index, wave in enumerate(waves):
        for at in (at for one in wave for at in one.reads + one.writes if at.buffer in lives):
            lives[at.buffer].append(index)
    assert all(start % 256 == 0 and start + b.size <= total for b, start in offsets.items())
    for a, b in itertools.combinations(offsets, 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]


def test_a_long_chain_needs_room_for_two_values():
    values = [scratch(256) for _ in range(50)]
    assert (
        plan_scratch(schedule([task(a, b) for a, b in itertools.pairwise(values)]), 256)[1] == 512
    )
