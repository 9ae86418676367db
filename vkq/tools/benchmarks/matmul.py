"""Times single matmuls of random weights, for `vkq bench matmul`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkq.backends.base import Backend
from vkq.tools.benchmarks.suites import Case, time_ratios
from vkq.tools.random_weights import Recipe, random_matrix, random_transform
from vkq.tools.timers import Timers, timers_for
from vkq.weights.projection import Projection


def time_matmuls(
    backend: Backend,
    cases: Sequence[Case],
    sizes: Sequence[tuple[int, int]],
    batches: Sequence[int],
) -> tuple[float, list[dict[str, Any]]]:
    """The device's copy rate in GB/s, and the figures of each case at each size and batch."""
    timers = timers_for(backend)
    copy_rate, results = timers.copy_rate() / 1e9, []
    for size, batch in itertools.product(sizes, batches):
        found = {case.name: _measure(timers, *size, batch, case) for case in cases}
        times = {name: result["microseconds"] for name, result in found.items()}
        results += [found[case.name] | {"time_over": time_ratios(case, times)} for case in cases]
    return copy_rate, results


def _measure(timers: Timers, rows: int, columns: int, batch: int, case: Case) -> dict[str, Any]:
    rng, recipe = np.random.default_rng(0), Recipe.named(case.mode)
    matrix = random_matrix(rng, rows, columns, recipe)
    transform = random_transform(rng, columns, case.act_bits, recipe.sq, case.act_sparsity)
    config, seconds = timers.time_matmul(Projection(case.name, matrix, transform), columns, batch)
    return {
        "mode": case.name,
        "rows": rows,
        "columns": columns,
        "batch": batch,
        "bits_per_weight": 8 * matrix.nbytes / (rows * columns),
        "kernel": str(config),
        "microseconds": seconds * 1e6,
        "gb_per_s": matrix.nbytes / seconds / 1e9,
        "tops": 2 * batch * rows * columns / seconds / 1e12,
    }
