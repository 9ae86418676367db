"""A model as data: a few operations over rows of activations. docs/architecture.md has the map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vkq.weights.projection import Projection

Activation = Literal["silu", "relu2", "gelu_tanh"]


@dataclass(frozen=True, eq=False)
class Value:
    """Float32 activations [rows of the step, width], written by one operation."""

    width: int


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm; or, with a bias, LayerNorm, which subtracts the mean first."""

    gain: np.ndarray
    eps: float
    bias: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Rope:
    """FairLock elements i and i + head_size / 2 by the angle position * frequencies[i]."""

    frequencies: np.ndarray
    magnitude: float = 1.0

    def table(self, positions: np.ndarray) -> np.ndarray:
        """float32 [positions, head_size / 2, (cos, sin)]."""
        angles = positions[:, None] * self.frequencies.astype(np.float64)
        return (np.stack([np.cos(angles), np.sin(angles)], -1) * self.magnitude).astype(np.float32)


@dataclass(frozen=True, eq=False)
class CacheLayer:
    """One layer's heads, and the identity of its part of the KV cache."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope  # frequencies of zero turn nothing
    window: int | None = None  # a row sees only this many positions, its own included
    head_norms: tuple[Norm, Norm] | None = None  # RMSNorm of each query and key, before RoPE
    bits: int = 16  # of a stored element: a float, or with 8 an integer under one scale a head

    @property
    def head_bytes(self) -> int:
        """Of one head's key and value at one position."""
        return 4 * self.head_size if self.bits == 16 else 2 * (self.head_size + 4)


# What a Linear does with its product. Kernels do it while the sums are still in registers.


@dataclass(frozen=True)
class Add:
    """out = residual + product."""

    residual: Value


@dataclass(frozen=True)
class Activate:
    """out = activation(product)."""

    activation: Activation


@dataclass(frozen=True)
class Gate:
    """out = activation(gate) * product. With no `gate`, the first projection gates the second."""

    activation: Activation
    gate: Value | None


@dataclass(frozen=True)
class Heads:
    """Queries get RoPE and go to `out`. Keys get RoPE and, like values, go to the cache."""

    layer: CacheLayer
    part: Literal["q", "k", "v", "qkv"]


Finish = Add | Activate | Gate | Heads | None


@dataclass(frozen=True, eq=False)
class Embed:
    """out = the table's row for each token, with its rotation undone."""

    table: Projection
    out: Value
    positions: np.ndarray | None = None  # float32 [context, width]: a learned vector to add


@dataclass(frozen=True, eq=False)
class Linear:
    """out = finish(projection(norm(source))). Only fusion makes one with several projections."""

    source: Value
    projections: tuple[Projection, ...]
    out: Value | None
    norm: Norm | None = None
    finish: Finish = None


@dataclass(frozen=True, eq=False)
class Attention:
    """Each row attends to its own sequence's cache, up to and including its position."""

    query: Value
    layer: CacheLayer
    out: Value


@dataclass(frozen=True, eq=False)
class Merge:
    """out = first + second - residual, where both of those have added to the residual."""

    first: Value
    second: Value
    residual: Value
    out: Value


Op = Embed | Linear | Attention | Merge


@dataclass(frozen=True)
class Graph:
    """The body runs on every row of a step; the head only on rows whose logits are wanted."""

    body: tuple[Op, ...]
    head: Linear
    max_context: int

    @property
    def vocabulary(self) -> int:
        return self.head.projections[0].rows

    @property
    def cache_layers(self) -> list[CacheLayer]:
        return [op.layer for op in self.body if isinstance(op, Attention)]

    def block_projections(self) -> Iterator[tuple[Projection, int]]:
        """The linear layers of the blocks, each with the width of its input."""
        for op in self.body:
            if isinstance(op, Linear):
                yield from ((projection, op.source.width) for projection in op.projections)

    def vocabulary_projections(self) -> list[Projection]:
        """The embedding and the head: one entry if they are tied."""
        tables = [op.table for op in self.body if isinstance(op, Embed)]
        return list(dict.fromkeys([*tables, *self.head.projections]))

    def with_cache_bits(self, bits: int) -> "Graph":
        layers = {layer: replace(layer, bits=bits) for layer in self.cache_layers}

        def visit(op: Op) -> Op:
            if isinstance(op, Linear) and isinstance(op.finish, Heads):
                return replace(op, finish=replace(op.finish, layer=layers[op.finish.layer]))
            return replace(op, layer=layers[op.layer]) if isinstance(op, Attention) else op

        return replace(self, body=tuple(map(visit, self.body)))

    def map_projections(self, change: Callable[[Projection], Projection]) -> "Graph":
        """A graph with each projection replaced. Tied ones are changed once and stay tied."""
        changed = {p: change(p) for p, _ in self.block_projections()}
        changed |= {p: change(p) for p in self.vocabulary_projections()}

        def linear(op: Linear) -> Linear:
            return replace(op, projections=tuple(changed[p] for p in op.projections))

        def visit(op: Op) -> Op:
            if isinstance(op, Embed):
                return replace(op, table=changed[op.table])
            return linear(op) if isinstance(op, Linear) else op

        return replace(self, body=tuple(map(visit, self.body)), head=linear(self.head))
