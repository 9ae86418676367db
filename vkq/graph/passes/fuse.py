"""Fuses primitive ops into the shapes of the kernels, so that a Llama layer is five ops.

Fusion is only ever an optimization. What no pattern matches runs on its op's plain kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, cast, get_args

import numpy as np

from vkq.graph.fused import (
    Activate,
    AddResidual,
    Epilogue,
    FusedCombine,
    FusedDelta,
    FusedEmbed,
    FusedExperts,
    FusedHadamard,
    FusedMatmul,
    FusedNorm,
    FusedRope,
    Gate,
    GatedConv,
    GatePair,
    Merge,
    RopeAndStore,
    Store,
)
from vkq.graph.graph import Block, Graph
from vkq.graph.ops import (
    Activation,
    Attention,
    Binary,
    Combine,
    Embed,
    EmbedPosition,
    ExpertMatmul,
    GatedDelta,
    Hadamard,
    Linear,
    Matmul,
    Norm,
    Op,
    Rope,
    ShortConv,
    StoreKV,
    Unary,
    Value,
)
from vkq.graph.passes.stacking import stack_siblings, stacked
from vkq.weights.dense import DenseMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

Supports = Callable[[Op], bool]  # whether the device has a kernel for a fused op
Match = tuple[Op, Sequence[Op]]  # a fused op, and the ops that it stands for

_PARTS: tuple[Literal["q", "k", "v"], ...] = ("q", "k", "v")


def fuse(graph: Graph, supports: Supports = lambda op: True) -> Graph:
    return graph.map_blocks(lambda block: stack_siblings(_fuse_block(block, supports), supports))


def _fuse_block(block: Block, supports: Supports) -> Block:
    """Matches from the last op back, so that the longest pattern gets each op."""
    patterns, place = _Patterns(block), {op: index for index, op in enumerate(block.ops)}
    result: dict[Op, Op | None] = {}
    for op in reversed(block.ops):
        for fused, covered in patterns.ending_at(op):
            if result.keys().isdisjoint(covered) and supports(fused):
                result |= dict.fromkeys(covered) | {max(covered, key=place.__getitem__): fused}
    # A norm or a rotation goes once every matmul that read it has taken it in.
    needed = {value for value, readers in block.readers.items() if not readers}  # by later blocks
    kept = []
    for op in reversed(block.edited(result).ops):
        if op.out in needed or not isinstance(op, Norm | Hadamard):
            kept.append(op)
            needed.update(op.inputs)
    return Block(tuple(reversed(kept)))


class _Patterns:
    def __init__(self, block: Block) -> None:
        self._block, self._writer = block, block.private_writer

    def ending_at(self, op: Op) -> Iterator[Match]:
        """The ways to fuse the op with those before it, best first."""
        match op:
            case Attention() if op.inputs[1] not in self._block.writers:
                yield from self._queries(op)
            case Attention():
                yield from self._attention_inputs(op)
            case Binary(function="clamped_swiglu"):
                gate, up = (self._writer(value, ExpertMatmul) for value in op.inputs)
                if gate and up and gate.inputs == up.inputs:
                    pair = [
                        self._experts(m, op.out, GatePair("clamped_swiglu")) for m in (gate, up)
                    ]
                    if both := stacked(pair):
                        yield both, (gate, up, op)
            case Binary(inputs=(a, b), function=function) if a.width == b.width:
                for first, second in (a, b), (b, a):
                    if function == "add":
                        yield from self._sum(first, second, op)
                    elif function == "multiply":
                        yield from self._delta(first, second, op)
                        yield from self._gated_convolution(first, second, op)
                        yield from self._gate(first, second, op)
                        yield from self._gated_experts(first, second, op)
            case Unary() if activation := _activation(op):
                if matmul := self._writer(op.inputs[0], Matmul):
                    yield self._matmul(matmul, op.out, Activate(activation)), (matmul, op)
            case Unary(function="scale") if add := self._writer(op.inputs[0], Binary):
                for fused, covered in self.ending_at(add):
                    if isinstance(fused, FusedNorm) and fused.bias is None:
                        yield replace(fused, out=op.out, factor=op.constant), (*covered, op)
            case Matmul():
                yield self._matmul(op, op.out, Store()), (op,)
            case ExpertMatmul():
                yield self._experts(op, op.out, Store()), (op,)
            case Hadamard() if norm := self._shared_norm(op.inputs[0]):
                yield FusedHadamard(norm.inputs, op.out, op.signs, op.block, norm=norm), (op,)

    def _matmul(self, op: Matmul, out: Value, epilogue: Epilogue, *operand: Value) -> FusedMatmul:
        (source,), projection, blocks = op.inputs, op.projection, 1
        rotation, readers = self._block.writers.get(source), self._block.readers[source]
        if isinstance(rotation, Hadamard) and all(_can_rotate(one, rotation) for one in readers):
            (source,), projection = rotation.inputs, _rotating(projection, rotation)
            blocks = rotation.block // projection.width
        norm = self._shared_norm(source)
        inputs = norm.inputs[0] if norm else source, *operand
        return FusedMatmul(inputs, out, (projection,), norm, epilogue, blocks)

    def _experts(self, op: ExpertMatmul, out: Value, epilogue: Epilogue) -> FusedExperts:
        (source, choices), norm = op.inputs, self._shared_norm(op.inputs[0])
        inputs = norm.inputs[0] if norm else source, choices
        return replace(FusedExperts.plain(op), inputs=inputs, out=out, norm=norm, epilogue=epilogue)

    def _shared_norm(self, value: Value) -> Norm | None:
        """The norm that writes the value, if it is of whole rows and all its readers take it in."""
        norm = self._block.writers.get(value)
        if not isinstance(norm, Norm) or norm.size != value.width:
            return None

        def takes_in(op: Op) -> bool:
            if isinstance(op, Hadamard):
                return norm.bias is None and op.order is None and not op.inverse
            return isinstance(op, Linear) and op.input_width == norm.size

        return norm if all(map(takes_in, self._block.readers[value])) else None

    def _sum(self, first: Value, second: Value, add: Op) -> Iterator[Match]:
        if matmul := self._writer(second, Matmul):
            yield self._matmul(matmul, add.out, AddResidual(), first), (matmul, add)
        if norm := self._writer(second, Norm):
            fused = FusedNorm((*norm.inputs, first), add.out, norm.gain, norm.eps, norm.bias)
            yield fused, (norm, add)
        if combine := self._writer(second, Combine):
            for inputs, covered in self._shared_expert(first):
                yield FusedCombine((*combine.inputs, *inputs), add.out), (*covered, combine, add)
            yield FusedCombine((*combine.inputs, first), add.out), (combine, add)
        tokens, positions = self._writer(first, Embed), self._writer(second, EmbedPosition)
        if tokens and positions:
            embed = FusedEmbed((), add.out, tokens.table, positions.table, on_host=tokens.on_host)
            yield embed, (tokens, positions, add)
        less = self._writer(second, Binary)
        if less and less.function == "subtract" and less.inputs[1].width == first.width:
            yield Merge((first, *less.inputs), add.out), (less, add)

    def _shared_expert(self, value: Value) -> Iterator[tuple[tuple[Value, ...], tuple[Op, ...]]]:
        """For value = x + y * sigmoid(one number): those three, and the ops."""
        add = self._writer(value, Binary)
        product = self._writer(add.inputs[1], Binary) if add else None
        gate = self._writer(product.inputs[1], Unary) if product else None
        if not (add and product and gate):
            return
        functions = add.function, product.function, gate.function
        widths = gate.out.width, product.out.width
        if functions == ("add", "multiply", "sigmoid") and widths == (1, value.width):
            yield (add.inputs[0], product.inputs[0], *gate.inputs), (gate, product, add)

    def _gate(self, first: Value, second: Value, multiply: Op) -> Iterator[Match]:
        unary, up = self._writer(first, Unary), self._writer(second, Matmul)
        if not (unary and up and (activation := _activation(unary))):
            return
        if gate := self._writer(unary.inputs[0], Matmul):
            pair = [self._matmul(op, multiply.out, GatePair(activation)) for op in (gate, up)]
            if both := stacked(pair):
                yield both, (gate, unary, up, multiply)
        yield self._matmul(up, multiply.out, Gate(activation), *unary.inputs), (unary, up, multiply)

    def _gated_experts(self, first: Value, second: Value, multiply: Op) -> Iterator[Match]:
        unary, up = self._writer(first, Unary), self._writer(second, ExpertMatmul)
        gate = self._writer(unary.inputs[0], ExpertMatmul) if unary else None
        if (
            unary
            and up
            and gate
            and gate.inputs == up.inputs
            and (activation := _activation(unary))
        ):
            pair = [self._experts(op, multiply.out, GatePair(activation)) for op in (gate, up)]
            if both := stacked(pair):
                yield both, (gate, unary, up, multiply)

    def _delta(self, first: Value, second: Value, multiply: Op) -> Iterator[Match]:
        norm, gate = self._writer(first, Norm), self._writer(second, Unary)
        delta = self._writer(norm.inputs[0], GatedDelta) if norm else None
        silu = self._writer(delta.inputs[0], Unary) if delta else None
        convolution = self._writer(silu.inputs[0], ShortConv) if silu else None
        if not (norm and gate and delta and silu and convolution):
            return
        is_of_heads = norm.size == delta.heads.value_size and norm.bias is None
        if is_of_heads and gate.function == silu.function == "silu":
            inputs = *convolution.inputs, *delta.inputs[1:], *gate.inputs
            fields = delta.state, delta.heads, delta.rates, delta.bias, convolution, norm
            covered = convolution, silu, delta, norm, gate, multiply
            yield FusedDelta(inputs, multiply.out, *fields), covered

    def _gated_convolution(self, first: Value, second: Value, multiply: Op) -> Iterator[Match]:
        op = self._writer(first, ShortConv)
        before = self._writer(op.inputs[0], Binary) if op else None
        if op and before and before.function == "multiply" and before.inputs[1].width > 1:
            fused = GatedConv((*before.inputs, second), multiply.out, op.state, op.taps)
            yield fused, (before, op, multiply)

    def _queries(self, op: Attention) -> Iterator[Match]:
        """The input of an attention to an earlier layer's cache."""
        rope, size = self._writer(op.inputs[0], Rope), op.cache.head_size
        if not (rope and rope.head_size == 2 * rope.pairs == size):
            return
        epilogue, chain = RopeAndStore("q", op.cache, op.heads, rope.rotary), list[Op]([rope])
        if (norm := self._writer(rope.inputs[0], Norm)) and _are_head_norms(norm, norm, size):
            epilogue, chain = replace(epilogue, norms=(norm, norm)), [norm, rope]
        if matmul := self._writer(chain[0].inputs[0], Matmul):
            yield self._matmul(matmul, rope.out, epilogue), (matmul, *chain)
        yield FusedRope(chain[0].inputs, rope.out, epilogue), chain

    def _attention_inputs(self, op: Attention) -> Iterator[Match]:
        stores = [self._writer(value, StoreKV) for value in op.inputs[1:]]
        if not (stores[0] and stores[1]) or len(self._block.readers[op.inputs[0]]) > 1:
            return
        # For q, k and v: the ops that the epilogue stands for, and the value that those start from.
        chains: list[list[Op]] = [[], [stores[0]], [stores[1]]]
        sources = [op.inputs[0], *stores[0].inputs, *stores[1].inputs]
        shared, size = RopeAndStore("qkv", op.cache, op.heads), op.cache.head_size

        def take(*pair: Op) -> None:
            for index, earlier in enumerate(pair):
                chains[index].append(earlier)
                sources[index] = earlier.inputs[0]

        q, k = (self._writer(value, Rope) for value in sources[:2])
        if q and k and q.rotary is k.rotary and q.head_size == k.head_size == 2 * q.pairs == size:
            shared = replace(shared, rotary=q.rotary)
            take(q, k)
        q_norm, k_norm = (self._writer(value, Norm) for value in sources[:2])
        if q_norm and k_norm and _are_head_norms(q_norm, k_norm, size):
            shared = replace(shared, norms=(q_norm, k_norm))
            take(q_norm, k_norm)
            if (v_norm := self._writer(sources[2], Norm)) and _are_head_norms(q_norm, v_norm, size):
                shared = replace(shared, norms=(q_norm, k_norm, v_norm))
                chains[2].append(v_norm)
                sources[2] = v_norm.inputs[0]

        separate: list[tuple[FusedMatmul, list[Op]]] = []
        standalone: list[Match] = []
        for part, chain, source, out in zip(_PARTS, chains, sources, op.inputs, strict=True):
            epilogue = replace(shared, part=part)
            if matmul := self._writer(source, Matmul):
                separate.append((self._matmul(matmul, out, epilogue), [matmul, *chain]))
            if chain:
                standalone.append((FusedRope((source,), out, epilogue), chain))
        # GGUF files often give the values a wider type than the queries and keys.
        for whole in shared, replace(shared, part="qk"):
            members = separate[: len(whole.part)]
            if len(separate) == len(_PARTS) and (joined := stacked([one for one, _ in members])):
                covered = [earlier for _, chain in members for earlier in chain]
                yield replace(joined, epilogue=whole), covered
        yield from separate
        yield from standalone


def _activation(op: Unary) -> Activation | None:
    return cast(Activation, op.function) if op.function in get_args(Activation) else None


def _are_head_norms(q: Norm, k: Norm, head_size: int) -> bool:
    return q.size == k.size == head_size and q.eps == k.eps and q.bias is None and k.bias is None


def _can_rotate(op: Op, rotation: Hadamard) -> bool:
    """Whether the op's own input transform can do the rotation."""
    if not isinstance(op, Matmul) or isinstance(op.projection.matrix, DenseMatrix):
        return False
    own = op.projection
    is_plain = own.transform.agrees_with(InputTransform(own.transform.act_bits))
    return is_plain and not (rotation.inverse or own.act_group or rotation.block % own.width)


def _rotating(projection: Projection, rotation: Hadamard) -> Projection:
    order = rotation.order
    signs = rotation.signs if order is None else rotation.signs[np.argsort(order)]
    transform = replace(projection.transform, rotate=True, smoothing=signs, permutation=order)
    return replace(projection, transform=transform)
