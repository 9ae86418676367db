"""What steers one answer token by token: penalties, biases and a grammar."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from vkq.dispatch.adjustments import Adjustment
from vkq.text.grammar import Constraint


class Guide:
    """Penalties count the tokens of the answer, as OpenAI's do, and none of the prompt."""

    def __init__(
        self,
        presence: float,
        frequency: float,
        biases: Mapping[int, float],
        constraint: Constraint | None,
    ) -> None:
        self._presence, self._frequency, self._constraint = presence, frequency, constraint
        self._biases, self._counts = dict(biases), Counter[int]()
        self._seen: int | None = None  # the text's length at the last call

    @staticmethod
    def of(
        presence: float,
        frequency: float,
        biases: Mapping[int, float],
        constraint: Constraint | None,
    ) -> "Guide | None":
        """None if there is nothing to steer, so that a step needs nothing from the host."""
        steers = presence or frequency or any(biases.values()) or constraint
        return Guide(presence, frequency, biases, constraint) if steers else None

    def adjustment(self, tokens: list[int]) -> Adjustment:
        """For the token that follows these. The first call is with the prompt alone."""
        new = [] if self._seen is None else tokens[self._seen :]
        self._seen = len(tokens)
        if self._presence or self._frequency:
            for token in new:
                self._counts[token] += 1
                penalty = self._frequency + self._presence * (self._counts[token] == 1)
                self._biases[token] = self._biases.get(token, 0.0) - penalty
        return Adjustment(
            self._constraint.allowed(new) if self._constraint else None,
            np.fromiter(self._biases, np.uint32, len(self._biases)),
            np.fromiter(self._biases.values(), np.float32, len(self._biases)),
        )
