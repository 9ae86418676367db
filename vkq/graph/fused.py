"""The ops that the fusion pass makes. Each is the shape of one GPU kernel."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vkq.graph.ops import (
    Activation,
    Combine,
    Embed,
    ExpertMatmul,
    Experts,
    GatedDelta,
    Hadamard,
    Matmul,
    Norm,
    Op,
    Rotary,
    ShortConv,
    StoreKV,
    Value,
)
from vkq.graph.state import KVCache
from vkq.weights.projection import Projection

# The epilogues: what a matmul kernel does with its sums while they are still in registers.


@dataclass(frozen=True)
class Store:
    """out = sums."""


MAX_PARTS = 4
PART_ROWS = 64  # a part begins at a multiple of this, so that any device can bind it


@dataclass(frozen=True)
class Split:
    """Each projection's sums go to a `Part` of `out`, with those of all tokens together."""

    widths: tuple[int, ...]  # of the parts. Their projections are padded to `PART_ROWS`.


@dataclass(frozen=True)
class AddResidual:
    """out = operand + sums."""


@dataclass(frozen=True)
class Activate:
    """out = activation(sums)."""

    activation: Activation


@dataclass(frozen=True)
class Gate:
    """out = activation(operand) * sums."""

    activation: Activation


@dataclass(frozen=True)
class GatePair:
    """out = activation(the first projection's sums) * the second's; or that function of both."""

    activation: Activation | Literal["clamped_swiglu"]


@dataclass(frozen=True)
class RopeAndStore:
    """Queries and keys get their norms and then RoPE. Keys and values go to the cache.

    Queries go to `out`, in whatever order the device's attention kernels read them.
    """

    part: Literal["q", "k", "v", "qk", "qkv"]
    cache: KVCache
    heads: int
    rotary: Rotary | None = None  # of whole heads
    norms: tuple[Norm, ...] | None = None  # RMSNorm of each head of queries, keys and maybe values

    @property
    def first_head(self) -> int:
        """Where the part starts, if queries come first, then keys, and then values."""
        return {"k": self.heads, "v": self.heads + self.cache.kv_heads}.get(self.part, 0)

    @property
    def norms_values(self) -> bool:
        return len(self.norms or ()) == 3

    @property
    def has_queries(self) -> bool:
        return "q" in self.part


Epilogue = Store | Split | AddResidual | Activate | Gate | GatePair | RopeAndStore


@dataclass(frozen=True, eq=False)
class FusedMatmul(Op):
    """out = epilogue(projections(norm(source))). A second input is the epilogue's operand."""

    projections: tuple[Projection, ...]
    norm: Norm | None = None
    epilogue: Epilogue = Store()
    rotated_blocks: int = 1  # that one rotation of the input spans

    @staticmethod
    def of(op: Matmul) -> "FusedMatmul":
        return FusedMatmul(op.inputs, op.out, (op.projection,))

    @property
    def source(self) -> Value:
        return self.inputs[0]

    @property
    def operand(self) -> Value | None:
        return self.inputs[1] if len(self.inputs) > 1 else None

    @property
    def rows(self) -> int:
        return sum(projection.rows for projection in self.projections)

    @property
    def input_width(self) -> int:
        return self.source.width


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedExperts(FusedMatmul):
    """As an `ExpertMatmul`, with a norm, and a `Store` or a `GatePair`. It has no operand."""

    experts: Experts
    shared_input: bool
    on_host: bool

    @staticmethod
    def plain(op: ExpertMatmul) -> "FusedExperts":
        fields = op.inputs, op.out, (op.projection,)
        return FusedExperts(
            *fields, experts=op.experts, shared_input=op.shared_input, on_host=op.on_host
        )

    @property
    def operand(self) -> None:
        return None

    @property
    def choices(self) -> Value:
        return self.inputs[1]

    @property
    def expert_rows(self) -> int:
        return sum(projection.rows for projection in self.projections) // self.experts.count

    @property
    def rows(self) -> int:
        """Counts those that one token multiplies."""
        return self.expert_rows * self.experts.used

    @property
    def input_width(self) -> int:
        return self.source.width // (1 if self.shared_input else self.experts.used)


@dataclass(frozen=True, eq=False)
class FusedCombine(Combine):
    """out = the third input + the weighted sum.

    A fourth input is a shared expert's output. It is added too, times the sigmoid of the fifth.
    """


@dataclass(frozen=True, eq=False)
class Part(Op):
    """One of the outputs of a `Split`. It needs no kernel."""

    start: int  # the rows of the projections before it


@dataclass(frozen=True, eq=False)
class FusedRope(Op):
    """The `RopeAndStore` epilogue as a kernel of its own, for an input that is not a matmul's."""

    epilogue: RopeAndStore

    @staticmethod
    def of(op: StoreKV) -> "FusedRope":
        return FusedRope(op.inputs, op.out, RopeAndStore(op.part, op.cache, heads=0))


@dataclass(frozen=True, eq=False)
class FusedEmbed(Embed):
    """The token's row, plus a row for its position."""

    positions: np.ndarray


@dataclass(frozen=True, eq=False)
class FusedNorm(Norm):
    """out = (the second input + norm(the first)) * factor."""

    factor: float = 1.0


def factor_of(norm: Norm) -> float:
    return norm.factor if isinstance(norm, FusedNorm) else 1


@dataclass(frozen=True, eq=False)
class FusedHadamard(Hadamard):
    """The transform of an RMSNorm of the input."""

    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class GatedConv(ShortConv):
    """out = the third input * convolution(the first * the second)."""


@dataclass(frozen=True, eq=False)
class FusedDelta(GatedDelta):
    """out = norm(delta rule(silu(convolution(the first input)), b, a)) * silu(the fourth input)."""

    convolution: ShortConv
    norm: Norm  # RMSNorm of each head


@dataclass(frozen=True, eq=False)
class Merge(Op):
    """out = first + (second - residual), which joins two layers that ran side by side."""
