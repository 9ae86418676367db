"""One generation, as the scheduler and its reader both see it."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from vkq.backends.base import Sampling
from vkq.engine.cycle_policy import Odds
from vkq.engine.guide import Guide
from vkq.engine.speculation import Lookup


@dataclass(frozen=True)
class Score:
    """Log-probabilities under the model itself, before any penalty, filter or temperature."""

    logprob: float
    likeliest: list[tuple[int, float]]

    @staticmethod
    def of(token: int, logits: np.ndarray, count: int) -> "Score":
        shifted = logits - logits.max()
        total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
        count = min(count, len(logits))
        best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
        best.sort(key=lambda other: (-shifted[other], other))
        return Score(float(shifted[token]) - total, [(t, float(shifted[t]) - total) for t in best])

    @staticmethod
    def of_record(record: np.void, count: int) -> "Score":
        """From what a device has worked out."""
        others = zip(record["tokens"][:count].tolist(), record["logprobs"].tolist(), strict=False)
        return Score(float(record["logprob"]), list(others))


@dataclass(eq=False)
class Request:
    """One generation. The scheduler appends to `tokens`, and any thread reads them unlocked."""

    tokens: list[int]  # the prompt, then the answer so far
    sampling: Sampling
    end: int  # the length at which it is done
    stop_ids: Collection[int] = ()
    logprobs: int | None = None  # how many alternatives each score lists
    lookup: Lookup | None = None  # for speculation by prompt lookup
    guide: Guide | None = None
    score_prompt: bool = False  # until the prompt's tokens have their scores
    pause_at: int = sys.maxsize  # a reader that may lag moves this along
    cached: int | None = None  # prompt tokens that were in the KV cache when it began
    scores: dict[int, Score] = field(default_factory=dict)  # by position
    error: BaseException | None = None
    has_begun: bool = False  # whether it has its first new token
    odds: Odds | None = None  # for speculation by the model's drafter
    repeatable: bool = False  # whether no timing may decide what is drafted
    drafted: int = 0
    accepted: int = 0

    @property
    def done(self) -> bool:
        return len(self.tokens) >= self.end

    @property
    def paused(self) -> bool:
        return len(self.tokens) >= self.pause_at

    def cancel(self) -> None:
        """Ends the request. It takes no lock: the garbage collector may call it during a step."""
        self.end = 0

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error, self.end = error, 0
