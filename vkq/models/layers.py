"""The parts that decoder architectures share. Each adds its ops to the graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from vkq.checkpoints import Checkpoint
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Builder, Tensor
from vkq.graph.ops import Rotary
from vkq.graph.state import CONV_TAPS
from vkq.models.settings import read_activation, read_heads
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Projection

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under one prefix. `w["mlp"]` goes a level down."""

    checkpoint: Checkpoint
    name: str = ""

    def __getitem__(self, part: str | int) -> "Weights":
        return Weights(self.checkpoint, f"{self.name}.{part}" if self.name else str(part))

    @property
    def exists(self) -> bool:
        return self.checkpoint.has(self.name)

    def leave_out(self) -> None:
        """Lets this layer's weight and bias go unread."""
        self.checkpoint.leave_out(self["weight"].name, self["bias"].name)

    def vector(self, size: int) -> np.ndarray:
        return self.checkpoint.vector(self.name, size)

    def table(self, rows: int, columns: int) -> np.ndarray:
        return self.checkpoint.table(self.name, rows, columns)

    def projection(self, rows: int, columns: int, bias: bool = False) -> Projection:
        return self.checkpoint.projection(self.name, rows, columns, bias=bias)


def layers(g: Builder, w: Weights, c: Config) -> Iterator[tuple[int, Weights]]:
    """Each layer's index and tensors. Each turn of the loop makes one block of the graph."""
    return ((index, w[index]) for index in g.layers(c.count("num_hidden_layers")))


def vocabulary(table: Weights, head: Weights, c: Config) -> tuple[Projection, Projection]:
    """The embedding and the head: one object twice if they are tied."""
    shape = c.count("vocab_size"), c.count("hidden_size")
    if not c.flag("tie_word_embeddings", False):
        return table.projection(*shape), head.projection(*shape)
    # A tied pair may be stored under either name, or both. As in transformers, two that differ
    # are kept apart.
    present = [w for w in (table, head) if w["weight"].exists] or [table]
    stored = [w.projection(*shape) for w in present]
    return stored[0], stored[0] if _same(stored[0], stored[-1]) else stored[-1]


def linear(x: Tensor, w: Weights, rows: int, bias: bool = False) -> Tensor:
    return x.matmul(w.projection(rows, x.width, bias))


def split_linear(
    x: Tensor, w: Weights, parts: Mapping[str, int], bias: bool = False
) -> list[Tensor]:
    """The outputs of one tensor that stacks several matrices. `parts` names each and its rows."""
    whole = w.projection(sum(parts.values()), x.width, bias)
    if not isinstance(whole.matrix, DenseMatrix) and any(n % BLOCK_ROWS for n in parts.values()):
        raise ModelError(
            f"tensor {whole.name} is low-bit, so the rows of each of its parts must be a multiple "
            f"of {BLOCK_ROWS}: use the model's float checkpoint"
        )
    outputs = []
    for (part, rows), stop in zip(parts.items(), accumulate(parts.values()), strict=True):
        projection = replace(
            whole,
            name=f"{whole.name}[{part}]",
            matrix=whole.matrix.row_slice(stop - rows, stop),
            bias=None if whole.bias is None else whole.bias[stop - rows : stop],
        )
        outputs.append(x.matmul(projection))
    return outputs


def merged_linear(x: Tensor, w: Weights, merged: str, **parts: np.ndarray) -> list[Tensor]:
    """The outputs of matrices that are stored under their own names, or as rows of `merged`."""
    if not w[merged]["weight"].exists:
        return [linear(x, w[name], len(rows)) for name, rows in parts.items()]
    whole, outputs = w[merged].projection(sum(map(len, parts.values())), x.width), []
    for name, rows in parts.items():
        if not (part := whole.take_rows(rows)):
            raise ModelError(f"tensor {whole.name} mixes modes: use the model's float checkpoint")
        outputs.append(x.matmul(replace(part, name=w[name]["weight"].name)))
    return outputs


def convolve(x: Tensor, w: Weights, taps: int) -> Tensor:
    if taps not in CONV_TAPS:
        raise ModelError(
            f"a convolution of {taps} taps is not supported: "
            f"it must have {CONV_TAPS[0]} to {CONV_TAPS[-1]}"
        )
    return x.convolve(w.checkpoint.filters(w["weight"].name, x.width, taps))


def rms_norm(x: Tensor, w: Weights, c: Config, size: int | None = None) -> Tensor:
    """RMSNorm of the whole row, or of each head of `size`."""
    return x.norm(w["weight"].vector(size or x.width), c.number("rms_norm_eps", 1e-6))


def qkv(x: Tensor, w: Weights, c: Config, bias: bool = False) -> list[Tensor]:
    heads, kv_heads, size = read_heads(c)
    counts = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
    return [linear(x, w[name], count * size, bias) for name, count in counts.items()]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    c: Config,
    rotary: Rotary | None,
    *,
    window: int | None = None,
    scale: float | None = None,
    cap: float | None = None,
) -> Tensor:
    """RoPE, if there is any, and then attention."""
    size = read_heads(c).size
    if rotary:
        q, k = q.rope(rotary, size), k.rope(rotary, size)
    return q.attend(k, v, size, window=window, scale=scale, cap=cap)


def gate_and_up(x: Tensor, w: Weights, c: Config, bias: bool = False) -> Tensor:
    """The first half of a gated MLP."""
    gate, up = (
        linear(x, w[n], c.count("intermediate_size"), bias) for n in ("gate_proj", "up_proj")
    )
    return gate.activate(read_activation(c, "hidden_act", "silu")) * up


def gated_mlp(x: Tensor, w: Weights, c: Config, bias: bool = False) -> Tensor:
    return linear(gate_and_up(x, w, c, bias), w["down_proj"], x.width, bias)


def _same(a: Projection, b: Projection) -> bool:
    def equal(start: int) -> bool:
        ours, theirs = (p.matrix.row_slice(start, start + _ROWS_AT_ONCE) for p in (a, b))
        return np.array_equal(ours.to_float(), theirs.to_float())

    return a is b or all(map(equal, range(0, a.rows, _ROWS_AT_ONCE)))
