"""How experts run on the ordinary matmul kernels, on any device.

A table in the form of a step lists the choices: one row for each token and each of its experts. A
kernel takes its weights from the expert that its first row names, reads each row's input from that
choice's place, and writes the output there. For a few tokens each choice has workgroups of its own.
For many, the table is sorted by expert, and each expert's rows are padded to whole tiles.
"""

from vkq.dispatch.frame import Frame
from vkq.dispatch.rows import ROW_BYTES
from vkq.dispatch.tasks import Range, scratch
from vkq.graph.fused import FusedExperts
from vkq.graph.ops import Experts, Route, Value
from vkq.weights.packed import round_up

_MIN_SHARING = 3  # tokens for each expert, on average, at which a tile is worth its padding


def is_grouped(experts: Experts, tokens: int) -> bool:
    return tokens > 8 and tokens * experts.used >= _MIN_SHARING * experts.count


def wanted_tile(experts: Experts, tokens: int) -> int:
    return 64 if tokens * experts.used >= 48 * experts.count else 32


def table_rows(experts: Experts, tokens: int, tile: int) -> int:
    """The most rows that a table can need, however the tokens choose."""
    choices = tokens * experts.used
    return round_up(choices + min(experts.count, choices) * (tile - 1), tile)


def new_table(frame: Frame, choices: Value, experts: Experts, tile: int) -> Range:
    table = scratch(ROW_BYTES * (1 + table_rows(experts, frame.tokens, tile)))
    frame.choice_tables[choices, tile] = table
    return table


def route_constants(op: Route) -> dict[str, int]:
    constants = {"EXPERTS": op.experts.count, "USED": op.experts.used}
    return constants | {"BY_SIGMOID": op.gating == "sigmoid", "NORMALIZE": op.normalize}


def input_constants(op: FusedExperts) -> dict[str, int]:
    return {"CHOICES_PER_INPUT": op.experts.used if op.shared_input else 1}
