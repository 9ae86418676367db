"""The modes of a block: which integers it holds, and in how many bit-planes."""

from dataclasses import dataclass

import numpy as np

from vkq.errors import InputError


@dataclass(frozen=True)
class Mode:
    """Holds the integers `step * code - zero`, for codes from 0 to `levels - 1`."""

    id: int  # stored in mode maps, and known to the shaders
    name: str
    planes: int
    levels: int
    step: int
    zero: int

    @property
    def lowest(self) -> int:
        return -self.zero

    @property
    def highest(self) -> int:
        return self.step * (self.levels - 1) - self.zero

    def holds(self, values: np.ndarray) -> np.ndarray:
        inside = (values >= self.lowest) & (values <= self.highest)
        return inside & ((values & 1) == 1) if self.step == 2 else inside

    def describe(self) -> str:
        if self.levels > 4:
            return f"odd integers from {self.lowest} to {self.highest}"
        return ", ".join(str(self.step * code - self.zero) for code in range(self.levels))


BINARY = Mode(0, "binary", planes=1, levels=2, step=2, zero=1)
TERNARY = Mode(1, "ternary", planes=2, levels=3, step=1, zero=1)
QUATERNARY = Mode(2, "quaternary", planes=2, levels=4, step=1, zero=0)
_BIPOLAR = [Mode(2 + n, f"bipolar{n}", n, 2**n, step=2, zero=2**n - 1) for n in range(1, 9)]

MODES = (BINARY, TERNARY, QUATERNARY, *_BIPOLAR)  # indexed by id
PLANES_BY_ID = np.array([mode.planes for mode in MODES], np.int64)


def bipolar(bits: int) -> Mode:
    if not isinstance(bits, int | np.integer) or not 1 <= bits <= 8:
        raise InputError(f"bipolar needs bits from 1 to 8, not {bits!r}")
    return _BIPOLAR[bits - 1]


def mode_named(name: str) -> Mode:
    for mode in MODES:
        if mode.name == name:
            return mode
    raise InputError(
        f"unknown mode {name!r}: use binary, ternary, quaternary, or bipolar1 to bipolar8"
    )
