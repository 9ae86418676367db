"""A cycle of speculation: draft some tokens, verify them in one step, and keep the right ones.

A draw depends only on the logits, the seed and the position. So the model samples after every
draft as a plain step would, and a draft is right if it is the token that was drawn. That keeps the
model's distribution whatever the drafts are. A drafter draws with the same noise, to agree often.
"""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from vkq.backends.base import NOT_FINITE, Sampling, Step

MAX_CYCLE_ROWS = 16
Cycles = Generator[list[int], None, None]


@dataclass(frozen=True)
class Speculation:
    step: Step  # one sequence's last token, and then any drafts that the caller has made
    drafts: int  # that the graph's drafter makes in each cycle, if the caller has made none
    sampling: Sampling
    end: int  # the length at which the text is done
    stop_ids: Collection[int] = ()

    @property
    def rows(self) -> int:
        return len(self.step.tokens) + self.drafts

    def accepted(self, step: Step, drawn: Sequence[int]) -> list[int]:
        """The tokens that count, of those that were drawn after each row of a verifying step."""
        for row, token in enumerate(drawn[:-1]):
            is_last = token in (NOT_FINITE, *self.stop_ids) or step.positions[row] + 2 >= self.end
            if is_last or token != step.tokens[row + 1]:
                return list(drawn[: row + 1])
        return list(drawn)


@runtime_checkable
class Speculator(Protocol):
    """What the built-in runners have beyond the plugin protocol."""

    has_drafter: bool

    def speculate(self, speculation: Speculation) -> Cycles:
        """Yields each cycle's tokens: the drafts that were right, and one more.

        The caller's drafts make one cycle. A drafter's go on while the caller takes them and the
        context has room for their rows, and the runner may work a cycle ahead. Cycles write the
        `target` and `spare` slots in turn, with the recurrent state before their last token.
        """
