"""The calls that a model file makes to describe its forward pass."""

import numpy as np

from vkq.graph.ops import (
    Activate,
    Activation,
    Add,
    Attention,
    CacheLayer,
    Embed,
    Finish,
    Gate,
    Graph,
    Heads,
    Linear,
    Norm,
    Op,
    Value,
)
from vkq.weights.projection import Projection


class Builder:
    def __init__(self) -> None:
        self._ops: list[Op] = []

    def embed(self, table: Projection, width: int, positions: np.ndarray | None = None) -> Value:
        out = Value(width)
        self._ops.append(Embed(table, out, positions))
        return out

    def linear(
        self, x: Value, weights: Projection, norm: Norm | None = None, add: Value | None = None
    ) -> Value:
        return self._linear(x, weights, norm, Add(add) if add else None)

    def activated(self, x: Value, weights: Projection, norm: Norm, activation: Activation) -> Value:
        return self._linear(x, weights, norm, Activate(activation))

    def gated(
        self, x: Value, gate: Projection, up: Projection, norm: Norm, activation: Activation
    ) -> Value:
        """activation(gate(x)) * up(x)."""
        return self._linear(x, up, norm, Gate(activation, self.linear(x, gate, norm)))

    def attention(
        self, x: Value, q: Projection, k: Projection, v: Projection, norm: Norm, layer: CacheLayer
    ) -> Value:
        query = self._linear(x, q, norm, Heads(layer, "q"))
        self._ops.append(Linear(x, (k,), None, norm, Heads(layer, "k")))
        self._ops.append(Linear(x, (v,), None, norm, Heads(layer, "v")))
        out = Value(q.rows)
        self._ops.append(Attention(query, layer, out))
        return out

    def finish(self, x: Value, head: Projection, norm: Norm, max_context: int) -> Graph:
        return Graph(tuple(self._ops), Linear(x, (head,), Value(head.rows), norm), max_context)

    def _linear(self, x: Value, weights: Projection, norm: Norm | None, finish: Finish) -> Value:
        out = Value(weights.rows)
        self._ops.append(Linear(x, (weights,), out, norm, finish))
        return out
