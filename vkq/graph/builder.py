"""The calls that a model makes to describe its forward pass. Each adds an op to the graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vkq.graph.graph import Block, Graph
from vkq.graph.ops import (
    Activation,
    Attention,
    Binary,
    BinaryFunction,
    Combine,
    Concat,
    DeltaHeads,
    Embed,
    EmbedPosition,
    ExpertMatmul,
    Experts,
    GatedDelta,
    Matmul,
    Norm,
    Op,
    Rope,
    Rotary,
    Route,
    ShortConv,
    Slice,
    StoreKV,
    Unary,
    Value,
)
from vkq.graph.state import KVCache, RecurrentState
from vkq.weights.projection import Projection


class Builder:
    """Ops before `layers` make the embedding, and ops after it make the head."""

    def __init__(self) -> None:
        self._blocks: list[list[Op]] = [[]]
        self._visible: set[Value] = set()
        self._lasting: set[Value] = set()  # which every later layer may read

    def embed(self, table: Projection, width: int, on_host: bool = False) -> "Tensor":
        return self.add(Embed((), Value(width), table, on_host=on_host))

    def embed_position(self, table: np.ndarray) -> "Tensor":
        return self.add(EmbedPosition((), Value(table.shape[1]), table))

    def input(self, width: int) -> "Tensor":
        """A value that no op of this graph writes. Only a drafter has one."""
        self._visible.add(value := Value(width))
        self._lasting.add(value)
        return Tensor(self, value)

    def link(self, to: "Tensor") -> Block:
        """The ops so far, as a block that writes the `input` of another graph."""
        *ops, last = self._blocks[-1]
        return Block((*ops, replace(last, out=to.value)))

    def layers(self, count: int) -> Iterator[int]:
        """Counts the layers. The ops of each turn of the loop make one block."""
        for index in range(count):
            self._begin_block()
            yield index
        self._begin_block()

    def graph(self, logits: "Tensor", max_context: int) -> Graph:
        embedding, *layers, head = (Block(tuple(ops)) for ops in self._blocks)
        if head.output is not logits.value:
            raise ValueError("the logits must come from the head's last op")
        return Graph(embedding, tuple(layers), head, max_context)

    def add(self, op: Op) -> "Tensor":
        if not self._visible.issuperset(op.inputs):
            raise ValueError("an op may read only its own block, and the output of the one before")
        self._blocks[-1].append(op)
        self._visible.add(op.out)
        return Tensor(self, op.out)

    def _begin_block(self) -> None:
        block = Block(tuple(self._blocks[-1]))
        self._lasting |= {op.out for op in block.find(StoreKV)}
        if len(self._blocks) == 1:  # fusion keeps the values that their own block does not read
            self._lasting |= {op.out for op in block.ops[:-1] if not block.readers[op.out]}
        self._visible = {block.output, *self._lasting}
        self._blocks.append([])


class Stored(NamedTuple):
    """A layer's keys and values, which it and any later layer may attend to."""

    cache: KVCache
    keys: Value
    values: Value


@dataclass(frozen=True)
class Tensor:
    """A value of the graph that is being built. `+`, `-` and `*` work element by element."""

    builder: Builder
    value: Value

    @property
    def width(self) -> int:
        return self.value.width

    def __add__(self, other: "Tensor") -> "Tensor":
        return self._binary("add", other)

    def __sub__(self, other: "Tensor") -> "Tensor":
        return self._binary("subtract", other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        if isinstance(other, Tensor):
            return self._binary("multiply", other)
        return self if other == 1 else self._then(Unary, "scale", float(other))

    def matmul(self, projection: Projection) -> "Tensor":
        return self.builder.add(Matmul((self.value,), Value(projection.rows), projection))

    def columns(self, start: int, width: int) -> "Tensor":
        if not 0 <= start <= self.width - width:
            raise ValueError(f"a width of {self.width} has no {width} columns from {start}")
        return self.builder.add(Slice((self.value,), Value(width), start))

    def concat(self, other: "Tensor") -> "Tensor":
        return self.builder.add(Concat((self.value, other.value), Value(self.width + other.width)))

    def norm(self, gain: np.ndarray, eps: float, bias: np.ndarray | None = None) -> "Tensor":
        self._require_heads(len(gain))
        return self._then(Norm, gain, eps, bias)

    def activate(self, activation: Activation) -> "Tensor":
        return self._then(Unary, activation)

    def clamped_swiglu(self, up: "Tensor") -> "Tensor":
        return self._binary("clamped_swiglu", up)

    def soft_cap(self, cap: float | None) -> "Tensor":
        return self if cap is None else self._then(Unary, "soft_cap", float(cap))

    def rope(self, rotary: Rotary, head_size: int) -> "Tensor":
        self._require_heads(head_size)
        return self._then(Rope, rotary, head_size)

    def attend(
        self,
        keys: "Tensor",
        values: "Tensor",
        head_size: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        cap: float | None = None,
        sinks: np.ndarray | None = None,
    ) -> "Tensor":
        """Stores the keys and values in a new cache, and attends to it with these queries."""
        stored = keys.store(values, head_size, window)
        return self.attend_to(stored, scale=scale, cap=cap, sinks=sinks)

    def store(self, values: "Tensor", head_size: int, window: int | None = None) -> Stored:
        """Stores these keys, and the values, in a new cache."""
        self._require_heads(head_size)
        cache = KVCache(self.width // head_size, head_size, window)
        keys, values = self._then(StoreKV, cache, "k"), values._then(StoreKV, cache, "v")
        return Stored(cache, keys.value, values.value)

    def attend_to(
        self,
        stored: Stored,
        *,
        scale: float | None = None,
        cap: float | None = None,
        sinks: np.ndarray | None = None,
    ) -> "Tensor":
        cache, inputs = stored.cache, (self.value, stored.keys, stored.values)
        self._require_heads(stored.keys.width)
        scale = cache.head_size**-0.5 if scale is None else scale
        op = Attention(inputs, Value(self.width), cache, scale, cache.window, cap, sinks)
        return self.builder.add(op)

    def route(
        self,
        used: int,
        *,
        normalize: bool = True,
        scale: float | np.ndarray = 1.0,
        sigmoid_bias: np.ndarray | None = None,
    ) -> "Routing":
        """Chooses experts by these scores: by their softmax, or by their sigmoid plus a bias."""
        experts, zeros = Experts(self.width, used), np.zeros(self.width, np.float32)
        scales = (zeros + scale).astype(np.float32)
        op = Route((self.value,), Value(2 * used), experts, "softmax", normalize, scales, zeros)
        if sigmoid_bias is not None:
            op = replace(op, gating="sigmoid", bias=sigmoid_bias)
        return Routing(self.builder.add(op), experts)

    def convolve(self, taps: np.ndarray) -> "Tensor":
        return self._then(ShortConv, RecurrentState(taps.size), taps)

    def gated_delta(
        self, b: "Tensor", a: "Tensor", heads: DeltaHeads, rates: np.ndarray, bias: np.ndarray
    ) -> "Tensor":
        """The gated delta rule on these queries, keys and values."""
        if (self.width, b.width, a.width) != (heads.input_width, heads.values, heads.values):
            raise ValueError(f"widths of {self.width}, {b.width} and {a.width} do not fit {heads}")
        out = Value(heads.values * heads.value_size)
        state, inputs = RecurrentState(out.width * heads.key_size), (self.value, b.value, a.value)
        return self.builder.add(GatedDelta(inputs, out, state, heads, rates, bias))

    def _then(self, kind: Callable[..., Op], *fields: object) -> "Tensor":
        return self.builder.add(kind((self.value,), Value(self.width), *fields))

    def _binary(self, function: BinaryFunction, other: "Tensor") -> "Tensor":
        if other.width not in (1, self.width):
            raise ValueError(f"cannot {function} widths of {self.width} and {other.width}")
        return self.builder.add(Binary((self.value, other.value), Value(self.width), function))

    def _require_heads(self, size: int) -> None:
        if self.width % size:
            raise ValueError(f"a width of {self.width} is not a multiple of {size}")


@dataclass(frozen=True)
class Routing:
    """Each token's choice of experts."""

    choices: Tensor
    experts: Experts

    def matmul(self, x: Tensor, projection: Projection, *, shared_input: bool) -> Tensor:
        out = Value(projection.rows // self.experts.count * self.experts.used)
        inputs = x.value, self.choices.value
        return x.builder.add(ExpertMatmul(inputs, out, projection, self.experts, shared_input))

    def combine(self, x: Tensor) -> Tensor:
        out = Value(x.width // self.experts.used)
        return x.builder.add(Combine((x.value, self.choices.value), out))
