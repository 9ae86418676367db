"""The code tables and vector tables of the IQ and FP4 types. The `gguf` package has the numbers."""

from functools import cache
from typing import Any

import numpy as np


def _type(name: str) -> Any:
    from gguf import quants  # only files of these types wait for it

    return getattr(quants, name)


@cache
def values(name: str) -> tuple[int, ...]:
    """The integer that each of the 16 codes stands for."""
    return tuple(_type(name).kvalues)


@cache
def grid(name: str) -> np.ndarray:
    """128 + each column of each vector, before signs, as uint8 [vectors, columns]."""
    kind = _type(name)
    kind.init_grid()
    vectors = kind.grid[0, 0]
    if name == "IQ1_S":  # in eighths: one is added, or with the index's top bit taken off
        vectors = np.vstack([8 * vectors + 1, 8 * vectors - 1])
    entries: np.ndarray = (128 + vectors).astype(np.uint8)
    return entries
