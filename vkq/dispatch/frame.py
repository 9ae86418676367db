"""Where a step's values lie on the device."""

from collections.abc import Mapping
from typing import ClassVar

from vkq.dispatch.steps import AttentionKey
from vkq.dispatch.tasks import Range, Task, scratch
from vkq.graph.fused import Part
from vkq.graph.ops import Value
from vkq.weights.packed import round_up


class Frame:
    """What the tasks of one microbatch share. A value with no given place gets scratch memory."""

    row_alignment: ClassVar[int] = 1  # in floats

    def __init__(
        self, tokens: int, places: Mapping[Value, Range], attention: AttentionKey = AttentionKey()
    ) -> None:
        self.tokens, self.attention = tokens, attention
        self._places = dict(places)
        # For a `Route`'s output and a size of tile, the table of choices: see dispatch/experts.py.
        self.choice_tables: dict[tuple[Value, int], Range] = {}

    @classmethod
    def stride(cls, value: Value) -> int:
        """The floats from one token's row to the next."""
        return round_up(value.width, cls.row_alignment)

    def place_part(self, op: Part) -> list[Task]:
        size = 4 * self.tokens * self.stride(op.out)
        self._places[op.out] = self[op.inputs[0]].part(4 * self.tokens * op.start, size)
        return []

    def __getitem__(self, value: Value) -> Range:
        if value not in self._places:
            self._places[value] = scratch(4 * self.tokens * self.stride(value))
        return self._places[value]
