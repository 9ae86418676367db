"""The primitive ops that models are written in. reference.py says what each computes."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from vkq.graph.state import KVCache, RecurrentState
from vkq.weights.projection import Projection

Activation = Literal["silu", "relu2", "gelu_tanh", "sigmoid"]
UnaryFunction = Literal[Activation, "scale", "soft_cap"]
BinaryFunction = Literal["add", "subtract", "multiply", "clamped_swiglu"]

MAX_EXPERTS, MAX_USED_EXPERTS = 1024, 64
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # of clamped_swiglu, gpt-oss's gate; kernels have them too
HADAMARD_BLOCKS = tuple(2**n for n in range(4, 11))


@dataclass(frozen=True, eq=False)
class Value:
    """Float32 activations [tokens of the step, width], written by one op."""

    width: int


@dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[Value, ...]
    out: Value


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Looks up each token's row of the table, and undoes the table's rotation."""

    table: Projection
    # A token reads one row, so a large table that no matmul shares is not worth device memory.
    on_host: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class EmbedPosition(Op):
    """Looks up a row for each token's position."""

    table: np.ndarray  # float32 [the model's longest context, width]


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """An op that multiplies by a projection."""

    projection: Projection

    @property
    def input_width(self) -> int:
        return self.inputs[0].width


@dataclass(frozen=True, eq=False)
class Matmul(Linear):
    """Multiplies by one matrix, with its input transform and its bias."""


@dataclass(frozen=True)
class Experts:
    count: int
    used: int  # by each token


@dataclass(frozen=True, eq=False)
class Route(Op):
    """Chooses each token's experts by their scores. The output is their ids, then their weights.

    The weights are a softmax or a sigmoid of the scores. Of equal scores, the lower id wins.
    """

    experts: Experts
    gating: Literal["softmax", "sigmoid"]
    normalize: bool  # whether the chosen weights are made to sum to 1
    scales: np.ndarray  # float32 [experts], which then multiply them
    bias: np.ndarray  # float32 [experts]. Added to a sigmoid, it sways the choice but no weight.


@dataclass(frozen=True, eq=False)
class ExpertMatmul(Linear):
    """Multiplies by the matrix of each expert that the second input, a `Route`, chose.

    The projection stacks all experts' rows. The output has a part for each choice, side by side.
    """

    experts: Experts
    shared_input: bool  # or else the input has a part for each choice too
    on_host: bool = field(default=False, kw_only=True)  # as the device has no room for it

    @property
    def input_width(self) -> int:
        return self.inputs[0].width // (1 if self.shared_input else self.experts.used)


@dataclass(frozen=True, eq=False)
class Combine(Op):
    """Sums the parts of the first input, by the weights of the second, a `Route`."""


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """RMSNorm; or, with a bias, LayerNorm, which subtracts the mean first.

    If the gain is narrower than the input, each head of that width is normalized by itself.
    """

    gain: np.ndarray
    eps: float
    bias: np.ndarray | None = None

    @property
    def size(self) -> int:
        return len(self.gain)


@dataclass(frozen=True, eq=False)
class Unary(Op):
    """An activation; or `constant` * x; or the soft cap, `constant` * tanh(x / `constant`)."""

    function: UnaryFunction
    constant: float = 1.0


@dataclass(frozen=True, eq=False)
class Binary(Op):
    """Combines two inputs, element by element. The second may have one element for each token."""

    function: BinaryFunction


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """Copies the input's columns from `start` on."""

    start: int


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Copies the first input's columns, and then the second's."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE's settings: pair i turns by position * frequencies[i], and grows by the magnitude."""

    frequencies: np.ndarray
    magnitude: float | np.ndarray = 1.0  # for all pairs, or for each
    # LongRoPE: the original context, and the settings that replace these in any longer one.
    extended: "tuple[int, Rotary] | None" = None

    def for_context(self, context: int) -> "Rotary":
        return self.extended[1] if self.extended and context > self.extended[0] else self

    def table(self, positions: np.ndarray) -> np.ndarray:
        """The RoPE table, as float32 [positions, pairs, (cos, sin)]."""
        angles = positions[:, None] * self.frequencies.astype(np.float64)
        table = np.stack([np.cos(angles), np.sin(angles)], -1)
        return (table * np.reshape(self.magnitude, (-1, 1))).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Rotates elements i and i + `pairs` of each head. Those past the pairs stay as they are."""

    rotary: Rotary
    head_size: int

    @property
    def pairs(self) -> int:
        return len(self.rotary.frequencies)


@dataclass(frozen=True, eq=False)
class Hadamard(Op):
    """Gathers by `order`, multiplies by `signs`, and takes the Hadamard transform of each block.

    The `inverse` transforms first, and then multiplies.
    """

    signs: np.ndarray  # float32 [width]
    block: int
    order: np.ndarray | None = None  # column c reads input order[c]
    inverse: bool = False


@dataclass(frozen=True, eq=False)
class StoreKV(Op):
    """Writes keys or values to the cache. Its output stands for them, and is for `Attention`."""

    cache: KVCache
    part: Literal["k", "v"]


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Each token attends to its own sequence, up to and including its position.

    The inputs are the queries, and the outputs of `StoreKV` for the keys and for the values. Those
    may come from an earlier layer.
    """

    cache: KVCache
    scale: float  # of the scores
    window: int | None = None  # a token sees only this many positions, its own included
    cap: float | None = None  # a soft cap on the scaled scores
    # float32 [heads]: a score for each head that joins its softmax, and has no value.
    sinks: np.ndarray | None = None

    @property
    def heads(self) -> int:
        return self.out.width // self.cache.head_size


@dataclass(frozen=True, eq=False)
class Recurrent(Op):
    """An op that takes a sequence's tokens in order, and carries a state from each to the next."""

    state: RecurrentState


@dataclass(frozen=True, eq=False)
class ShortConv(Recurrent):
    """A causal convolution of each column by itself. The last tap is the present token's."""

    taps: np.ndarray  # float32 [taps, width]


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a gated delta rule. Several value heads may share one query and key."""

    keys: int
    values: int
    key_size: int
    value_size: int
    tiled: bool = False  # value head h has key head h % keys, as in GGUF; or else neighbours share

    @property
    def key_of_value(self) -> np.ndarray:
        heads = np.arange(self.values)
        return heads % self.keys if self.tiled else heads // (self.values // self.keys)

    @property
    def input_width(self) -> int:
        return 2 * self.keys * self.key_size + self.values * self.value_size


@dataclass(frozen=True, eq=False)
class GatedDelta(Recurrent):
    """The gated delta rule: linear attention, whose state is a matrix S for each value head.

    The first input holds all queries, then all keys, then all values. Queries and keys are
    normalized to length 1, and queries divided by the root of their size. The other inputs, b and
    a, have one element for each value head. For each token:

        S *= exp(rates * softplus(a + bias));  S += k (sigmoid(b) (v - S'k))';  out = S'q
    """

    heads: DeltaHeads
    rates: np.ndarray  # float32 [value heads], negative
    bias: np.ndarray
