"""Probes of the kernels that only some models or options use. Each brings in as few as it can."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from vkq.backends.base import CacheShape, Runner, Sampling, Step
from vkq.backends.numpy.backend import NumpyBackend
from vkq.backends.spirv.attention import SHORT_CONTEXT
from vkq.backends.spirv.experts import copy_task
from vkq.backends.spirv.prefetch import fetch_task
from vkq.backends.vulkan.backend import VulkanBackend
from vkq.backends.vulkan.tolerance import is_close
from vkq.dispatch.adjustments import Adjustment
from vkq.dispatch.speculation import Speculation
from vkq.graph.builder import Builder, Tensor
from vkq.graph.graph import Drafter, Graph
from vkq.graph.ops import DeltaHeads, Hadamard, Rotary, Value
from vkq.graph.passes.parallel_layers import side_by_side
from vkq.weights.dense import DenseMatrix
from vkq.weights.pack import pack
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

_WIDTH = 128  # and the vocabulary, as there is no head
_ROWS, _CONTEXT, _HEAD = 24, 64, 32
_FAR = SHORT_CONTEXT + _ROWS  # a position where attention is split
_ROTARY = Rotary(100.0 ** -np.linspace(0, 1, _HEAD // 2))

Layer = Callable[[Tensor], Tensor]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _dense(rows: int, columns: int = _WIDTH) -> Projection:
    return Projection("probe", DenseMatrix(_normal(rows, columns).astype(np.float16)))


def _binary(columns: int, scale: float) -> Projection:
    signs = np.sign(_normal(_WIDTH, columns)).astype(np.int8)
    return Projection("probe", pack(signs, scales=scale), InputTransform())


def _graph(layer: Layer, layers: int = 1, width: int = _WIDTH) -> Graph:
    g = Builder()
    x = g.embed(_dense(width, width), width)
    for _ in g.layers(layers):
        x = layer(x)
    return g.graph(x * -1.0, _CONTEXT)


def _elementwise(x: Tensor) -> Tensor:
    return x + x.activate("silu")


def _norm(x: Tensor) -> Tensor:
    return x.norm(_normal(_WIDTH), 1e-5)


def _hadamard(x: Tensor) -> Tensor:
    signs = np.sign(_normal(_WIDTH))
    return x.builder.add(Hadamard((x.value,), Value(_WIDTH), signs, _WIDTH, None, False))


def _attention(x: Tensor) -> Tensor:
    queries = x.norm(_normal(_HEAD), 1e-5).rope(_ROTARY, _HEAD)
    return queries.attend(x.rope(_ROTARY, _HEAD), x, _HEAD)


def _wide_head(x: Tensor) -> Tensor:
    """A head that most subgroups cannot hold. Small keys spread its attention."""
    return x.attend(x * 0.1, x, x.width)


def _attention_output(x: Tensor) -> Tensor:
    """A GPU may run this projection with the attention, and the next then reads fixed point."""
    output, binary, small = _binary(2 * _WIDTH, 0.1), _binary(_WIDTH, 0.1), _binary(_WIDTH, 0.02)
    x = x + x.concat(x * -1.0).attend(x * 0.1, x, _WIDTH).matmul(output)
    h = _norm(x)
    # One moved rounding moves many more here, so this part is kept small.
    return x + (h.matmul(binary).activate("silu") * h.matmul(binary)).matmul(small)


def _delta_rule(x: Tensor) -> Tensor:
    heads, rates = DeltaHeads(1, 2, _HEAD, _HEAD), np.array([-1, -0.1], np.float32)
    return x.gated_delta(x.columns(0, 2), x.columns(2, 2), heads, rates, _normal(2))


def _experts(x: Tensor) -> Tensor:
    routing = x.columns(0, 4).route(2)
    return routing.combine(routing.matmul(x, _dense(4 * 32), shared_input=True))


def _step(start: int, stop: int) -> Step:
    positions = np.arange(start, stop, dtype=np.int32)
    return Step(positions * 5, 0 * positions, positions, np.zeros((1, 1), np.int32))


def _shape(kv_bits: int = 16) -> CacheShape:
    return CacheShape(1, _CONTEXT, 1, kv_bits)


def _agrees(
    graph: Callable[[], Graph], backend: VulkanBackend, kv_bits: int = 16, rows: int = _ROWS
) -> bool:
    def logits(runner: Runner) -> np.ndarray:
        with closing(runner):
            runner.forward(_step(0, rows))
            return runner.logits(range(rows))

    runners = (one.load(graph(), _shape(kv_bits)) for one in (backend, NumpyBackend()))
    return is_close(*map(logits, runners))


def _layer(layer: Layer, kv_bits: int = 16) -> Callable[[VulkanBackend], bool]:
    return partial(_agrees, partial(_graph, layer), kv_bits=kv_bits)


def _long_context(layer: Layer, backend: VulkanBackend, kv_bits: int = 16) -> bool:
    """One token near the start, and then far on, drafts and one token."""
    graph = replace(_graph(layer), max_context=_FAR + 4)
    shape = CacheShape(1, _FAR + 4, 2, kv_bits)
    table = np.zeros((1, shape.pages_per_sequence), np.int32)
    table[0, -1] = 1  # the first page stands for all the others, to give them keys

    def logits(runner: Runner) -> Iterator[np.ndarray]:
        with closing(runner):
            for start, stop in (
                (0, _ROWS),
                (_ROWS, _ROWS + 1),
                (_FAR, _FAR + 3),
                (_FAR + 3, _FAR + 4),
            ):
                step = _step(start, stop)
                runner.forward(replace(step, tokens=step.tokens % _WIDTH, page_table=table))
                yield runner.logits([stop - start - 1])

    runners = (one.load(graph, shape) for one in (backend, NumpyBackend()))
    return is_close(*(np.vstack([*logits(runner)]) for runner in runners))


def _scores(backend: VulkanBackend) -> bool:
    with closing(backend.load(_graph(_elementwise), _shape())) as runner:
        runner.forward(_step(0, 1))
        (logits,), (record,) = runner.logits([0]), runner.score([0], [7])
    wanted = logits - np.logaddexp.reduce(logits)
    got = np.array([[record["logprob"], *record["logprobs"]]])
    return record["tokens"][0] == logits.argmax() and is_close(
        got, np.array([[wanted[7], *np.sort(wanted)[::-1][: len(record["tokens"])]]])
    )


def _adjustments(backend: VulkanBackend) -> bool:
    """Only tokens 0 to 31 are allowed. The larger bias is on one that is not."""
    tokens, biases = np.array([9, 40], np.uint32), np.array([50, 90], np.float32)
    adjustment = Adjustment(np.array([2**32 - 1], np.uint32), tokens, biases)
    with closing(backend.load(_graph(_elementwise), _shape())) as runner:
        runner.forward(_step(0, 1))
        return list(runner.generate([0], [Sampling()], 1, lambda: [adjustment])) == [[9]]


def _drafting(backend: VulkanBackend) -> bool:
    """The model drafts for itself, so every draft is right."""
    graph = replace(_graph(_attention), drafter=Drafter(_graph(_attention)))
    with closing(backend.load(graph, _shape())) as runner:
        runner.forward(_step(0, 1))
        wanted = [token for (token,) in runner.generate([0], [Sampling()], 4)]
        with closing(runner.speculate(Speculation(_step(0, 1), 1, Sampling(), _CONTEXT))) as cycles:
            return list(islice(cycles, 2)) == [wanted[:2], wanted[2:]]


def _copying(backend: VulkanBackend) -> bool:
    """A prefetch has no result, so it only has to do no harm."""
    data, caps = _normal(5000), backend.capabilities
    with backend.workspace() as space:
        source, target = space.heap.upload([data]), space.heap.zeros(data.nbytes)
        space.record_best(lambda caps: [[copy_task(caps, source, target)]]).run()
        space.record([[fetch_task(source, caps)]]).run()
        return np.array_equal(space.heap.read(target).view(np.float32), data)


OP_PROBES: dict[str, Callable[[VulkanBackend], bool]] = {
    "elementwise ops": _layer(_elementwise),
    "norms": _layer(_norm),
    "RoPE": _layer(lambda x: x.rope(_ROTARY, _HEAD)),
    "Hadamard transforms": _layer(_hadamard),
    "layer pairs": partial(_agrees, lambda: side_by_side(_graph(_elementwise, 2), range(2))),
    "head norms": _layer(_attention),
    "the 8-bit cache": _layer(_attention, kv_bits=8),
    "drafts far into the context": partial(_long_context, _attention),
    "the 8-bit cache far into the context": partial(_long_context, _attention, kv_bits=8),
    "attention with its output projection": partial(_long_context, _attention_output),
    "wide heads": partial(_agrees, partial(_graph, _wide_head, width=512), rows=8),
    "short convolutions": _layer(lambda x: x.convolve(_normal(4, _WIDTH))),
    "the delta rule": partial(_agrees, partial(_graph, _delta_rule), rows=8),
    "the delta rule in prefill": _layer(_delta_rule),
    "experts": _layer(_experts),
    "log-probabilities": _scores,
    "masks and biases": _adjustments,
    "drafting": _drafting,
    "copying and prefetching": _copying,
}
