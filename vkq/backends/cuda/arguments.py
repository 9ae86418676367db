"""The structures that kernels take as arguments. Each has the fields of its C twin, in order."""

from dataclasses import dataclass
from typing import NamedTuple

from vkq.dispatch.tasks import Range


@dataclass(frozen=True)
class Out:
    """Marks an argument that the task writes."""

    at: Range


class Matrix(NamedTuple):  # weights.cuh
    planes: Range | None
    highs: Range | None
    ratios: Range | None
    scales: Range | None
    offsets: Range | None
    map: Range | None
    center: float
    rows: int


class Input(NamedTuple):  # input.cuh
    source: Range | None = None
    table: Range | None = None
    eps: float = 0
    rms_scale: float = 0


class Prepared(NamedTuple):  # shape.cuh
    values: Range | Out | None = None
    act_scales: Range | Out | None = None
    stride: int = 0


class Epilogue(NamedTuple):  # epilogue.cuh
    out: Out | None
    operand: Range | None
    bias: Range | None
    cache: Out | None
    step: Range | None
    tokens: int
    rows: int
    stride: int
    first_head: int = 0


class Cache(NamedTuple):  # attention.cu
    data: Range | Out
    scales: Range | Out | None
    staged: Range | None
    pages: Range
    pages_per_sequence: int


class StateParts(NamedTuple):  # gated_delta.cu
    taps_at: int = 0
    inputs_at: int = 0
    rates_at: int = 0
    gains_at: int = 0
    matrices_at: int = 0


class Sampler(NamedTuple):  # sampling.cuh
    settings: Range
    pages: Range
    pages_per_sequence: int
    vocabulary: int
