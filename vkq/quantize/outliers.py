"""SQ-format for activations: which input channels stay at 8 bits."""

from dataclasses import dataclass

import numpy as np

from vkq.errors import InputError
from vkq.weights.packed import ceil_div


@dataclass(frozen=True)
class Outliers:
    sparsity: float  # the share of activations that are narrow
    dynamic: bool = False  # each token picks its own, where calibration would pick channels

    def __post_init__(self) -> None:
        if not 0 < self.sparsity < 1:
            raise InputError(
                f"the activations' sparsity must be between 0 and 1, such as 0.75, "
                f"not {self.sparsity:g}"
            )

    def wide_blocks(self, inputs: int, width: int) -> int:
        """The number of 8-bit blocks: a whole number, as a block has one grid, and at least one."""
        return 0 if self.dynamic else max(round(inputs * (1 - self.sparsity) / width), 1)

    def wide_in_block(self, width: int) -> int:
        return min(max(round(width * (1 - self.sparsity)), 1), width - 1) if self.dynamic else 0


def gather_outliers(harm: np.ndarray, wide_blocks: int, width: int) -> np.ndarray:
    """A permutation that fills the first blocks with the channels that would do most harm.

    A block's rounding error grows with the square of its channels' total, so within each kind of
    block they are dealt out evenly.
    """
    ranked, wide = np.argsort(-harm, kind="stable"), wide_blocks * width
    parts = [_dealt(part, width) for part in (ranked[:wide], ranked[wide:]) if len(part)]
    return np.concatenate(parts).astype(np.int32)


def _dealt(ranked: np.ndarray, width: int) -> np.ndarray:
    """Deals ranked channels to the blocks, back and forth. The last block may be short."""
    seats = np.arange(ceil_div(len(ranked), width) * width).reshape(-1, width).T.copy()
    seats[1::2] = seats[1::2, ::-1]
    out = np.empty_like(ranked)
    out[seats[seats < len(ranked)]] = ranked
    return out
