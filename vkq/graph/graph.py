"""A model's forward pass, as blocks of ops."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from vkq.errors import ModelError
from vkq.graph.ops import Attention, Embed, Linear, Matmul, Op, Recurrent, Value
from vkq.graph.state import KVCache, RecurrentState
from vkq.weights.projection import Projection

InputGroup = tuple[Linear, ...]  # matmuls that read one value, for all tokens or by one routing
T = TypeVar("T", bound=Op)


@dataclass(frozen=True, eq=False)
class Block:
    """Ops in the order that they run. They read each other, and the output of the block before.

    A layer may also read an earlier layer's keys and values, and a second output of the embedding.
    """

    ops: tuple[Op, ...]

    @cached_property
    def input(self) -> Value:
        """The one value that the block needs. A layer that runs beside another has no more."""
        first, *others = (value for value in self.readers if value not in self.writers)
        if others:
            raise ModelError(
                "this model's layers share KV caches or have embeddings of their own, so they "
                "cannot run side by side: leave out --parallel-layers"
            )
        return first

    @property
    def output(self) -> Value:
        return self.ops[-1].out

    @cached_property
    def writers(self) -> dict[Value, Op]:
        return {op.out: op for op in self.ops}

    @cached_property
    def readers(self) -> dict[Value, list[Op]]:
        """The ops that read each value, in order, and once for each time that they do."""
        readers: dict[Value, list[Op]] = {op.out: [] for op in self.ops}
        for op in self.ops:
            for value in op.inputs:
                readers.setdefault(value, []).append(op)
        return readers

    def private_writer(self, value: Value, kind: type[T]) -> T | None:
        """The op of this kind that writes the value, if no more than one op reads that."""
        op = self.writers.get(value)
        return op if isinstance(op, kind) and len(self.readers[value]) == 1 else None

    def edited(self, changes: Mapping[Op, Op | None]) -> "Block":
        """A block with these ops replaced, or for None left out."""
        return Block(tuple(kept for op in self.ops if (kept := changes.get(op, op))))

    def find(self, kind: type[T]) -> list[T]:
        return [op for op in self.ops if isinstance(op, kind)]

    @property
    def input_groups(self) -> list[InputGroup]:
        """The matmuls that may be quantized."""
        groups: dict[tuple[Value, ...], list[Linear]] = {}
        for op in (op for op in self.find(Linear) if not op.projection.keeps_floats):
            groups.setdefault(op.inputs, []).append(op)
        return [tuple(group) for group in groups.values()]


@dataclass(frozen=True)
class Graph:
    """The embedding and the layers run on every token of a step. The head runs only on the tokens
    whose logits are wanted.
    """

    embedding: Block
    layers: tuple[Block, ...]
    head: Block
    max_context: int
    drafter: "Drafter | None" = None  # only for backends that say they take one

    @cached_property
    def body(self) -> Block:
        """The embedding and the layers, as one block."""
        return Block(tuple(op for block in (self.embedding, *self.layers) for op in block.ops))

    @cached_property
    def bodies(self) -> Block:
        """The body, and then any drafter's: every op that keeps something of a token."""
        return Block(self.body.ops + self.drafter.body_ops) if self.drafter else self.body

    @property
    def hidden(self) -> Value:
        """The residual stream after the last layer, which the head reads."""
        return self.head.input

    @property
    def logits(self) -> Value:
        return self.head.output

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @property
    def caches(self) -> list[KVCache]:
        return list(dict.fromkeys(op.cache for op in self.bodies.find(Attention)))

    @property
    def states(self) -> list[RecurrentState]:
        return [op.state for op in self.bodies.find(Recurrent)]

    @cached_property
    def carried(self) -> list[list[Value]]:
        """For the embedding and then each layer, the values so far that later blocks read."""
        blocks = self.embedding, *self.layers, self.head
        last_read = {v: at for at, block in enumerate(blocks) for v in block.readers}
        kept: list[list[Value]] = [[]]
        for at, block in enumerate(blocks[:-1]):
            kept.append([v for v in (*kept[-1], *block.writers) if last_read[v] > at])
        return kept[1:]

    def block_projections(self) -> Iterator[tuple[Projection, int]]:
        """The layers' projections, each with the width of its input."""
        return ((op.projection, op.input_width) for op in self.bodies.find(Linear))

    def vocabulary_projections(self) -> list[Projection]:
        """The embedding's and the head's projections: one entry if they are tied."""
        tables = [op.table for op in self.body.find(Embed)]
        tables += [op.projection for op in self.head.find(Matmul)]
        tables += self.drafter.graph.vocabulary_projections() if self.drafter else []
        return list(dict.fromkeys(tables))

    def map_blocks(self, change: Callable[[Block], Block]) -> "Graph":
        layers = tuple(map(change, self.layers))
        drafter = self.drafter and self.drafter.map_blocks(change)
        return Graph(change(self.embedding), layers, change(self.head), self.max_context, drafter)

    def map_projections(self, change: Callable[[Projection], Projection]) -> "Graph":
        """A graph with each projection replaced. Tied ones are changed once and stay tied."""
        changed = {p: change(p) for p, _ in self.block_projections()}
        changed |= {p: change(p) for p in self.vocabulary_projections()}

        def visit(op: Op) -> Op:
            if isinstance(op, Embed):
                return replace(op, table=changed[op.table])
            return replace(op, projection=changed[op.projection]) if isinstance(op, Linear) else op

        return self.map_blocks(lambda block: Block(tuple(map(visit, block.ops))))


@dataclass(frozen=True)
class Drafter:
    """A small model that guesses a model's next tokens. Its caches share the model's pages.

    An MTP head has an input: the hidden state of the position before. It has both links.
    """

    graph: Graph
    from_model: Block | None = None  # makes that input from the model's `hidden`, a token late
    from_draft: Block | None = None  # or from the drafter's own, of the draft before

    @property
    def links(self) -> list[Block]:
        return [link for link in (self.from_model, self.from_draft) if link]

    @property
    def body_ops(self) -> tuple[Op, ...]:
        return (self.from_model.ops if self.from_model else ()) + self.graph.body.ops

    def map_blocks(self, change: Callable[[Block], Block]) -> "Drafter":
        return Drafter(self.graph.map_blocks(change), *map(change, self.links))
