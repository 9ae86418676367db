"""An MLP's hidden units, which can be put in any order without changing what it computes."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkq.graph.graph import Block
from vkq.graph.ops import Binary, Matmul, Op, Unary


@dataclass(frozen=True)
class HiddenUnits:
    """The rows of some matmuls, which reach the columns of one other by element-wise ops alone."""

    writers: tuple[Matmul, ...]
    reader: Matmul

    @property
    def matmuls(self) -> tuple[Matmul, ...]:
        return *self.writers, self.reader


def hidden_units(layer: Block) -> Iterator[HiddenUnits]:
    for reader in layer.find(Matmul):
        sources: list[Op | None] = [layer.writers.get(reader.inputs[0])]
        for op in sources:  # which grows meanwhile
            if isinstance(op, Unary | Binary):
                sources += [layer.writers.get(value) for value in op.inputs]
        writers = tuple(op for op in layer.find(Matmul) if op in sources)
        inside = {reader, *sources}.difference(writers)
        if all(
            isinstance(op, Matmul | Unary | Binary)
            and op.out.width == reader.input_width
            and inside.issuperset(layer.readers[op.out])
            for op in sources
        ):
            yield HiddenUnits(writers, reader)
