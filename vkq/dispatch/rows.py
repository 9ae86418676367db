"""A step's rows and sampling settings, as the shaders read them."""

import math
from collections.abc import Sequence

import numpy as np

from vkq.backends.base import PAGE, Sampling, Step
from vkq.backends.spirv.lowering import SETTINGS


def row_states(step: Step) -> np.ndarray:
    """uint32 [rows, (token, sequence, position, slot)]."""
    pages = step.page_table[step.sequences, step.positions // PAGE]
    slots = pages * PAGE + step.positions % PAGE
    return np.stack([step.tokens, step.sequences, step.positions, slots], 1).astype(np.uint32)


def with_count(rows: np.ndarray) -> np.ndarray:
    return np.vstack([np.array([len(rows), 0, 0, 0], np.uint32), rows])


def is_one_run(rows: np.ndarray) -> bool:
    return bool((np.diff(rows[:, 1:3], axis=0) == (0, 1)).all())


def sampler_settings(sampling: Sequence[Sampling]) -> np.ndarray:
    settings = [
        (
            one.temperature,
            min(one.top_k, 2**32 - 1),
            one.top_p,
            math.log(one.min_p) if one.min_p > 0 else -1e30,
            one.repeat_penalty,
            one.seed,
        )
        for one in sampling
    ]
    return np.array(settings, SETTINGS)
