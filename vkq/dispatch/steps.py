"""The kinds of step, and what decides whether two steps can share a recording."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_ROWS = 1024  # in a step. More would add scratch memory, and no speed.
MAX_HEAD_ROWS = 64  # logits are wide, so the head takes fewer rows at a time than the body

# "body" and "decode" start from tokens, "head" and "sample" from picked rows of the last body.
# Under masks and biases a step is cut in two: "logits" is a decode step up to its sampling, and
# "draw" adjusts the logits and samples from them.
Kind = Literal["body", "head", "sample", "decode", "logits", "draw"]
WHOLE_KINDS: dict[Kind, Kind] = {"logits": "decode", "draw": "sample"}  # whose kernels they use
SAMPLING_KINDS = "sample", "decode", "draw"


class StepRows(NamedTuple):
    """What a device may know of a step's rows when it chooses kernels."""

    tokens: int
    positions: int  # the most that a row attends to
    runs: int  # of consecutive positions of one sequence
    sequences: int


class AttentionKey(NamedTuple):
    """What attention is recorded for. Each device sets these by its own thresholds."""

    contiguous: bool = False  # rows continue the row before them
    distinct_sequences: bool = False  # no two rows are of one sequence
    split_kv: bool = False  # the context is long enough to be split across workgroups


class StepKey(NamedTuple):
    """What a step is recorded for. Steps with equal keys share a recording."""

    kind: Kind
    rows: int  # that are recorded. Tiles past the live rows return at once.
    microbatch_rows: int
    attention: AttentionKey
    serial: bool
    stagger: int = 0  # see OverlapConfig
    prefetch_bytes: int = 0
    scored: bool = False  # whether the rows' tokens get log-probabilities
    verifies: bool = False  # whether it is a cycle of speculation
    drafts: int = 0  # that such a cycle's drafter makes


@dataclass(frozen=True)
class RowLimits:
    """The most rows that a device takes at once, for one model."""

    step: int = MAX_ROWS
    microbatch: int = MAX_ROWS
    head: int = MAX_HEAD_ROWS
