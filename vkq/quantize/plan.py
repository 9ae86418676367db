"""Which mode and group size the user's budget or mode comes to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vkq.errors import InputError
from vkq.weights.modes import BINARY, QUATERNARY, Mode, bipolar
from vkq.weights.packed import BLOCK_ROWS, WHOLE_ROW, block_width, ceil_div, round_up

Shape = tuple[int, int]

_SCALE_BITS = 16


@dataclass(frozen=True)
class Plan:
    mode: Mode
    group: int

    def stored_bits(self, shape: Shape) -> int:
        rows, columns = shape
        padded = round_up(columns, block_width(columns, self.group))
        groups = 1 if self.group == WHOLE_ROW else ceil_div(padded, self.group)
        return round_up(rows, BLOCK_ROWS) * padded * self.mode.planes + rows * groups * _SCALE_BITS


def uniform_mode(planes: int) -> Mode:
    """The mode with the most levels in this many planes."""
    return {1: BINARY, 2: QUATERNARY}.get(planes) or bipolar(planes)


def plan_for_mode(mode: Mode, columns: int) -> Plan:
    """A plan with groups of 128, or of 64 where that pads less."""
    return Plan(mode, block_width(columns))


def head_group(bits: int) -> int | None:
    """A head's group size. Its error goes straight into the logits, so under 8 bits it is small."""
    return 32 if bits < 8 else None


def plan_for_budget(bits: float, shapes: Sequence[Shape]) -> Plan:
    """The widest mode that fits, with the finest group that then fits."""
    modes = [uniform_mode(planes) for planes in range(8, 0, -1)]
    plans = [Plan(mode, group) for mode in modes for group in (32, 64, 128)]
    plans.append(Plan(BINARY, WHOLE_ROW))  # one scale for a row is the last resort
    weights = sum(rows * columns for rows, columns in shapes)
    costs = {plan: sum(map(plan.stored_bits, shapes)) / weights for plan in plans}
    for plan, cost in costs.items():
        if cost <= bits:
            return plan
    smallest = math.ceil(min(costs.values()) * 1000) / 1000  # rounded up, so that it can be used
    raise InputError(
        f"a budget of {bits:g} bits is too small: with its scales and padding this model needs "
        f"at least {smallest:g} bits per weight"
    )
