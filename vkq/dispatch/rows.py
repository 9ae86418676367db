"""A step's rows and sampling settings, as the kernels read them."""

import math
from collections.abc import Sequence

import numpy as np

from vkq.backends.base import PAGE, Sampling, Step
from vkq.dispatch.steps import StepRows

ROW_BYTES = 16  # of a row's state, and of the header before the rows
RUN_BYTES = 32  # of a sequence's entry in the run table, as runs.glsl has it
SETTINGS = np.dtype("f4, u4, f4, f4, f4, u4")  # as sampling.glsl has them
RING = 4  # sampled tokens that each row keeps for the host
SAMPLE_CHUNK = 256  # logits that one workgroup of the sampler scans


def row_states(step: Step) -> np.ndarray:
    """Each row's state, as uint32 [rows, (token, sequence, position, slot)]."""
    pages = step.page_table[step.sequences, step.positions // PAGE]
    slots = pages * PAGE + step.positions % PAGE
    return np.stack([step.tokens, step.sequences, step.positions, slots], 1).astype(np.uint32)


def run_table(step: Step, sequences: int) -> np.ndarray:
    """For each sequence: its run's first position and the one after its last, and its slots."""
    table = np.zeros((sequences, RUN_BYTES // 4), np.uint32)
    for sequence, rows in step.runs().items():
        start = step.positions[rows[0]]
        table[sequence, :7] = start, start + len(rows), *step.state_slots(sequence)
    return table


def with_count(rows: np.ndarray) -> np.ndarray:
    return np.vstack([np.array([len(rows), 0, 0, 0], np.uint32), rows])


def describe_rows(step: Step) -> StepRows:
    breaks = (np.diff(step.sequences) != 0) | (np.diff(step.positions) != 1)
    sequences = len(set(step.sequences.tolist()))
    return StepRows(
        len(step.tokens), int(step.positions.max()) + 1, int(breaks.sum()) + 1, sequences
    )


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
