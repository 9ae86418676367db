"""A mixture of gated MLPs, in place of one, as several families have it."""

from dataclasses import replace
from typing import Any

import numpy as np

from vkq.checkpoints import Keys
from vkq.checkpoints.config import Config
from vkq.errors import ModelError
from vkq.graph.builder import Routing, Tensor
from vkq.graph.ops import MAX_EXPERTS, MAX_USED_EXPERTS
from vkq.models import gguf
from vkq.models.layers import Weights
from vkq.models.settings import read_activation
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import BLOCK_ROWS
from vkq.weights.projection import Projection, joined

# For families whose experts' matrices are w1, w3 and w2.
NUMBERED = {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
GGUF_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def gguf_tensors(mlp: str = "mlp") -> dict[str, str]:
    names = {
        f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")
    }
    names |= {"ffn_gate_inp": "gate", "exp_probs_b.bias": "expert_bias"}
    return {f"blk.N.{stem}": f"model.layers.N.{mlp}.{name}" for stem, name in names.items()}


def gguf_settings(keys: Keys, partial_rope: bool = False) -> dict[str, Any]:
    """As `decoder_settings`. A file with no dense MLP need not give the width of one."""
    if not keys.has("feed_forward_length"):
        keys = keys.with_value("feed_forward_length", keys.count("expert_feed_forward_length"))
    return gguf.decoder_settings(keys, partial_rope=partial_rope)


def read_experts(c: Config) -> tuple[int, int]:
    """How many experts there are, and how many of them each token uses."""
    key = "num_experts" if c.values.get("num_local_experts") is None else "num_local_experts"
    count, used = c.count(key), c.count("num_experts_per_tok")
    if count > MAX_EXPERTS or used > min(count, MAX_USED_EXPERTS):
        raise ModelError(
            f"{used} of {count} experts in {c.source} is not supported: "
            f"use a model that chooses up to {MAX_USED_EXPERTS} of up to {MAX_EXPERTS}"
        )
    return count, used


def scores(x: Tensor, w: Weights, rows: int, bias: bool = False) -> Tensor:
    """A router's matmul. It stays in floats, as a small error there changes a choice."""
    matrix = DenseMatrix(w.table(rows, x.width))
    offsets = w["bias"].vector(rows) if bias else None
    return x.matmul(Projection(w["weight"].name, matrix, bias=offsets, keeps_floats=True))


def route(x: Tensor, w: Weights, c: Config, **settings: Any) -> Routing:
    count, used = read_experts(c)
    return scores(x, w["gate"], count).route(used, **settings)


def mixture(x: Tensor, w: Weights, c: Config, routing: Routing) -> Tensor:
    gate, up = gate_and_up(x, w, c, routing)
    return down(gate.activate(read_activation(c, "hidden_act", "silu")) * up, w, x.width, routing)


def gate_and_up(
    x: Tensor,
    w: Weights,
    c: Config,
    routing: Routing,
    bias: bool = False,
    interleaved: bool = False,
) -> list[Tensor]:
    """In one tensor, an expert's gate comes first; or if `interleaved`, has the even rows."""
    inner = c.count("moe_intermediate_size", c.count("intermediate_size", 1))
    if inner % BLOCK_ROWS or x.width % BLOCK_ROWS:
        raise ModelError(
            f"experts of {inner} by {x.width} are not supported: "
            f"both sizes must be multiples of {BLOCK_ROWS}"
        )
    count, w = routing.experts.count, w["experts"]
    rows = np.arange(count * 2 * inner).reshape(count, 2, inner)
    if interleaved:
        rows = rows.reshape(count, inner, 2).swapaxes(1, 2)
    parts = {"gate_proj": rows[:, 0].ravel(), "up_proj": rows[:, 1].ravel()}
    if (both := w["gate_up_proj"])["weight"].exists:
        whole = both.projection(rows.size, x.width, bias)
        pair = [_part(whole, w[name], own) for name, own in parts.items()]
    elif bias and both["bias"].exists:  # `vkq quantize` parts the matrices, but not their bias
        offsets = both["bias"].vector(rows.size)
        pair = [
            replace(w[name].projection(len(own), x.width), bias=offsets[own])
            for name, own in parts.items()
        ]
    else:
        pair = [_stacked(w, name, count, inner, x.width, bias) for name in parts]
    return [routing.matmul(x, projection, shared_input=True) for projection in pair]


def down(h: Tensor, w: Weights, width: int, routing: Routing, bias: bool = False) -> Tensor:
    count, inner = routing.experts.count, h.width // routing.experts.used
    projection = _stacked(w["experts"], "down_proj", count, width, inner, bias)
    return routing.combine(routing.matmul(h, projection, shared_input=False))


def _part(whole: Projection, w: Weights, rows: np.ndarray) -> Projection:
    part = whole.take_rows(rows)
    assert part  # a file's matrix has one mode
    return replace(part, name=w["weight"].name)


def _stacked(w: Weights, name: str, count: int, rows: int, columns: int, bias: bool) -> Projection:
    """All experts' matrices, from one tensor or from one for each."""
    if bias or w[name]["weight"].exists:
        return w[name].projection(count * rows, columns, bias)
    parts = [w[index][name].projection(rows, columns) for index in range(count)]
    matrix = joined([part.matrix for part in parts])
    if not matrix or not all(part.transform.agrees_with(parts[0].transform) for part in parts):
        raise ModelError(
            f"the experts of {w.name} differ in their format or their order of columns: "
            "use the model's float checkpoint, or one without act-order"
        )
    return replace(parts[0], name=w[name]["weight"].name, matrix=matrix)
