"""Ranges of one size that share allocations."""

from itertools import pairwise

import pytest

from vkq.dispatch.pools import PAGE_BYTES, Pools
from vkq.weights.packed import round_up

# The bytes of a Qwen3.5 27B layer's matrices in Q2_0, and of its recurrent state.
SIZES = 50_135_040, 25_067_520, 23_777_280, 8_847_360, 13_402_116


@pytest.mark.parametrize("layers", [1, 7, 30, 48])
def test_ranges_are_apart_and_little_is_wasted(layers):
    allocations, ranges = [], []
    pools = Pools(lambda size: allocations.append(size) or len(allocations) - 1)
    for size in SIZES * layers:
        index, offset = pools.take(size)
        assert offset % 512 == 0 and offset + size <= allocations[index]
        ranges.append(((index, offset), (index, offset + size)))
    assert all(one[1] <= other[0] for one, other in pairwise(sorted(ranges)))
    wanted = layers * sum(SIZES)
    assert sum(allocations) - wanted < (sum(SIZES) if layers in (7, 30) else 1 << 16)
    if layers == 48:
        alone = layers * sum(round_up(size, PAGE_BYTES) for size in SIZES)
        assert (
            sum(round_up(size, PAGE_BYTES) for size in allocations) - wanted < (alone - wanted) / 3
        )
