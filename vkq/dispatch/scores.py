"""Log-probabilities that the device works out, so that no logits need to leave it."""

from collections.abc import Callable

import numpy as np

from vkq.dispatch.rows import RING

ALTERNATIVES = 20
# A token's log-probability, or NaN if its logits are not finite; then the likeliest tokens.
RECORD = np.dtype(
    [("logprob", "f4"), ("tokens", "u4", ALTERNATIVES), ("logprobs", "f4", ALTERNATIVES)]
)

TakeScores = Callable[[np.ndarray], None]  # a step's records, one for each row


def records_at(data: np.ndarray, positions: list[int]) -> np.ndarray:
    """A copy of each row's record. As with sampled tokens, a row has a ring of them."""
    places = [RING * row + position % RING for row, position in enumerate(positions)]
    return data[: len(data) // RECORD.itemsize * RECORD.itemsize].view(RECORD)[places]
