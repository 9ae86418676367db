"""The buffer of a recurrent op, and the constants that every device's kernels for it take.

One buffer holds the op's small weights and its slots of state, as a kernel has few bindings.
"""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from vkq.dispatch.frame import Frame
from vkq.dispatch.tasks import Cost, Memory, Range, scratch
from vkq.errors import DeviceMemoryError
from vkq.graph.fused import FusedDelta
from vkq.graph.ops import GatedDelta, Norm, ShortConv, Value
from vkq.weights.packed import ceil_div, round_up

LANES = 4  # threads that share a column of a delta rule's state
CHUNK_ROWS = 16  # of the chunked delta rule
CHUNK_THREADS = CHUNK_ROWS**2
_MIXER_BYTES = 4 * CHUNK_ROWS * (CHUNK_ROWS + 1)


@dataclass(frozen=True)
class StateBuffer:
    at: Range
    starts: dict[str, int]  # of each part, in floats, by the kernels' names for them

    @staticmethod
    def allocate(
        op: ShortConv | GatedDelta, slots: int, memory: Memory, max_bytes: int = 4 << 30
    ) -> "StateBuffer":
        weights, states = {}, {}
        convolution = op.convolution if isinstance(op, FusedDelta) else op
        if isinstance(convolution, ShortConv):
            weights["taps_at"], states["inputs_at"] = convolution.taps, convolution.state.size
        if isinstance(op, GatedDelta):
            weights["rates_at"], states["matrices_at"] = np.c_[op.rates, op.bias], op.state.size
        if isinstance(op, FusedDelta):
            weights["gains_at"] = op.norm.gain
        padded = [np.pad(array.ravel(), (0, -array.size % 4)) for array in weights.values()]
        sizes = [*map(len, padded), *(round_up(slots * size, 4) for size in states.values())]
        if 4 * sum(sizes) > max_bytes:
            raise DeviceMemoryError(
                f"{slots} slots of recurrent state are more than this device can bind: "
                "run fewer sequences at once"
            )
        at = memory.zeros(4 * sum(sizes))
        memory.write([(at, np.concatenate(padded, dtype=np.float32))])
        return StateBuffer(at, dict(zip(weights | states, accumulate([0, *sizes]), strict=False)))


def split_delta(op: FusedDelta) -> tuple[ShortConv, GatedDelta, Norm]:
    """The ops of three kernels. The first ends in SiLU, and the last has the gate as an input."""
    source, b, a, gate = op.inputs
    convolution = replace(op.convolution, inputs=(source,), out=Value(source.width))
    rule = replace(op, inputs=(convolution.out, b, a), out=Value(op.out.width))
    return convolution, rule, replace(op.norm, inputs=(rule.out, gate), out=op.out)


def head_constants(op: GatedDelta) -> dict[str, int]:
    heads = op.heads
    constants = {"KEY_HEADS": heads.keys, "VALUE_HEADS": heads.values, "TILED": heads.tiled}
    return constants | {"KEY_SIZE": heads.key_size, "VALUE_SIZE": heads.value_size}


def delta_constants(op: GatedDelta, threads: int, fused: bool, chunk: int) -> dict[str, int]:
    """A `fused` kernel does all of a `FusedDelta`, for rows that are each of their own sequence."""
    return head_constants(op) | {
        "COLUMNS": threads // LANES,
        "CHUNK": 1 if fused else chunk,
        "TAPS": len(op.convolution.taps) if fused and isinstance(op, FusedDelta) else 0,
    }


def is_chunked(op: GatedDelta, tokens: int) -> bool:
    """Whether the chunked form pays, on a device with matrix units."""
    return tokens > CHUNK_ROWS and op.heads.values <= CHUNK_ROWS * op.heads.keys


def new_chunks(op: GatedDelta, tokens: int, runs: int) -> tuple[int, Range]:
    """The most chunks that a step can have, and room for them. A snapshot also ends a chunk."""
    count, heads = min(ceil_div(tokens, CHUNK_ROWS) + 2 * runs - 1, tokens), op.heads
    size = 4 * CHUNK_ROWS * heads.keys * heads.key_size + heads.values * _MIXER_BYTES
    return count, scratch(count * size)


def convolution_rows(frame: Frame) -> int:
    """The rows that one thread does."""
    return 8 if frame.tokens >= 64 and not frame.attention.distinct_sequences else 1


def delta_cost(op: GatedDelta, tokens: int, runs: int) -> Cost:
    return Cost(tokens, 16 * op.state.size, 8 * op.state.size * runs)
