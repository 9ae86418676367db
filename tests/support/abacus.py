"""A plugin backend written from vkq/backends/base.py alone. It inherits nothing from vkq.

It has the protocols' members and no others, so whatever else vkq asks of a backend fails here. Its
KV cache, its ops and its sampling are its own. vkq only unpacks weights and transforms inputs.
"""

from functools import cache

import numpy as np

from vkq.backends.base import NOT_FINITE, PAGE, PENALTY_WINDOW, DeviceInfo, Step
from vkq.errors import UnsupportedOpError
from vkq.graph import ops
from vkq.weights.transform import rotate


def devices():
    return [DeviceInfo("abacus", 0, "beads", is_gpu=False)]


def open_backend(device=None):
    return Abacus()


class Abacus:
    __slots__ = ()
    name, device = "abacus", "beads"

    def load(self, graph, cache, order="overlap"):
        return AbacusRunner(graph, cache)

    def project(self, x, projection):
        return _project(x, projection)

    def multiply(self, x, grid, matrix):
        out = x.astype(np.float64) @ matrix.to_float().T
        return out.astype(np.int32 if matrix.scales is None else np.float32)

    def close(self):
        _floats.cache_clear()


class AbacusRunner:
    __slots__ = ("_graph", "_hidden", "_kv", "_step", "_tokens")
    max_rows, max_sampled = 80, 3  # few, so that the engine has to keep to them
    setup_seconds = 0.0

    def __init__(self, graph, shape):
        self._graph, self._tokens = graph, np.zeros((shape.pages, PAGE), np.int32)
        self._kv = {
            (kv, part): np.zeros((shape.pages, PAGE, kv.kv_heads * kv.head_size), np.float16)
            for kv in graph.caches
            for part in "kv"
        }

    def forward(self, step):
        assert len(step.tokens) <= self.max_rows
        self._step = step
        self._tokens[_places(step, step.sequences, step.positions)] = step.tokens
        self._hidden = self._run(self._graph.body, {})

    def logits(self, rows):
        return self._run(self._graph.head, {self._graph.hidden: self._hidden[list(rows)]})

    def generate(self, rows, sampling, count):
        assert len(rows) <= self.max_sampled
        rows = list(rows)
        for remaining in reversed(range(count)):
            step = self._step
            tokens = [
                _sample(logits, self._tokens[_history(step, row)], settings)
                for row, logits, settings in zip(rows, self.logits(rows), sampling, strict=True)
            ]
            yield tokens
            if remaining:
                fed, positions = np.array(tokens, np.int32).clip(0), step.positions[rows] + 1
                self.forward(Step(fed, step.sequences[rows], positions, step.page_table))
                rows = list(range(len(rows)))

    def close(self):
        self._kv.clear()

    def _run(self, block, values):
        for op in block.ops:
            out = self._evaluate(op, *(values[value] for value in op.inputs))
            values[op.out] = out.astype(np.float32, copy=False)
        return values[block.output]

    def _evaluate(self, op, x=None, y=None, _=None):
        """One op's output. It covers a Llama, and refuses any other op by name."""
        step = self._step
        match op:
            case ops.Embed(table=table):
                rows = _floats(table.matrix)[step.tokens]
                if table.transform.rotate:
                    rows = rotate(rows.reshape(len(rows), -1, table.width)).reshape(rows.shape)
                return rows[:, : op.out.width]
            case ops.Matmul():
                return _project(x, op.projection)
            case ops.Norm(bias=None):
                heads = x.reshape(len(x), -1, op.size)
                rms = np.sqrt((heads**2).mean(-1, keepdims=True) + op.eps)
                return (heads / rms * op.gain).reshape(x.shape)
            case ops.Unary(function="silu"):
                return x * (1 + np.tanh(x / 2)) / 2
            case ops.Binary(function="add"):
                return x + y
            case ops.Binary(function="multiply"):
                return x * y
            case ops.Rope(rotary=rotary, pairs=pairs):
                heads = x.reshape(len(x), -1, op.head_size)
                angles = step.positions[:, None, None] * rotary.frequencies
                z = heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]
                z = z * np.exp(1j * angles) * rotary.magnitude
                return np.dstack([z.real, z.imag, heads[..., 2 * pairs :]]).reshape(x.shape)
            case ops.StoreKV():
                self._kv[op.cache, op.part][_places(step, step.sequences, step.positions)] = x
                return x
            case ops.Attention(window=None, cap=None):
                return np.stack([self._attend(op, query, row) for row, query in enumerate(x)])
        raise UnsupportedOpError(f"the abacus cannot run this {type(op).__name__}")

    def _attend(self, op, query, row):
        seen, heads, size = _history(self._step, row), op.cache.kv_heads, op.cache.head_size
        keys, values = (self._kv[op.cache, part][seen].reshape(-1, heads, size) for part in "kv")
        scores = np.einsum("hgd,thd->hgt", query.reshape(heads, -1, size), keys) * op.scale
        return np.einsum("hgt,thd->hgd", _softmax(scores), values).ravel()


@cache
def _floats(matrix):
    return matrix.row_slice(0, matrix.shape[0]).to_float()


def _project(x, projection):
    x = projection.prepare(x)
    out = x @ _floats(projection.matrix).T
    return out if projection.bias is None else out + projection.bias


def _places(step, sequences, positions):
    """The pages of these positions, and their offsets in them."""
    return step.page_table[sequences, positions // PAGE], positions % PAGE


def _history(step, row):
    """The places of a row's sequence, from its start to the row itself."""
    return _places(step, step.sequences[row], np.arange(step.positions[row] + 1))


def _softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _sample(logits, history, settings):
    """Draws a token. The draw depends only on the seed and the position, as speculation needs."""
    if not np.isfinite(logits).all():
        return NOT_FINITE
    logits, penalty = logits.astype(np.float64), settings.repeat_penalty
    recent = history[-PENALTY_WINDOW:]
    logits[recent] *= np.where(logits[recent] > 0, 1 / penalty, penalty)
    ranked = np.argsort(-logits, kind="stable")[: settings.top_k or None]
    if settings.temperature == 0:
        return int(ranked[0])
    odds = _softmax(logits[ranked])
    kept = ranked[(odds.cumsum() - odds <= settings.top_p) & (odds >= settings.min_p * odds[0])]
    random = np.random.default_rng([settings.seed, len(history)])
    return int(random.choice(kept, p=_softmax(logits[kept] / settings.temperature)))
