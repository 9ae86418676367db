"""A matmul outside any model: its memory, and how one that is too large is cut up."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.lowering import ROW_BUCKETS, bucket
from vkq.backends.spirv.matmul import SpirvMatmul
from vkq.dispatch.rows import ROW_BYTES
from vkq.dispatch.tasks import Memory, Range
from vkq.graph.fused import FusedMatmul
from vkq.graph.ops import Value
from vkq.weights.modes import Mode
from vkq.weights.packed import PackedMatrix
from vkq.weights.projection import Projection
from vkq.weights.transform import InputTransform

# Wider products are summed on the host. This keeps 64 rows within any device's binding, and
# loops short: Debian's lavapipe silently ends them after 65,535 iterations.
_MAX_COLUMNS = 1 << 16


class StandaloneMatmul:
    """A projection on the device, with room for `tokens` rows of input and of output."""

    def __init__(
        self,
        memory: Memory,
        device: Capabilities,
        projection: Projection,
        inputs: int,
        tokens: int,
        grid: Mode | None = None,
    ) -> None:
        self._memory, self._caps, self.tokens = memory, device, tokens
        self._source, self._out = Value(inputs), Value(projection.rows)
        self.loaded = SpirvMatmul(
            FusedMatmul((self._source,), self._out, (projection,)), memory, device, grid
        )
        self._step = memory.zeros(ROW_BYTES * (1 + tokens))
        self._places = {
            v: memory.allocate(4 * tokens * SpirvFrame.stride(v)) for v in (self._source, self._out)
        }

    def frame(self, caps: Capabilities | None = None) -> SpirvFrame:
        return SpirvFrame(caps or self._caps, self.tokens, self._step, self._places)

    def write(self, x: np.ndarray) -> None:
        padded = np.zeros((len(x), SpirvFrame.stride(self._source)), np.float32)
        padded[:, : x.shape[1]] = x
        count = np.array([len(x)], np.uint32)
        self._memory.write([(self._places[self._source], padded), (self._step, count)])

    def read(self, count: int) -> np.ndarray:
        """The first rows of the output, as float32. An exact matmul's bits are int32."""
        data = self._memory.read(self._output.part(0, 4 * count * SpirvFrame.stride(self._out)))
        return data.view(np.float32).reshape(count, -1)[:, : self._out.width]

    def poison(self) -> None:
        """Fills the output with NaN, so that an element left unwritten shows."""
        self._memory.write([(self._output, np.full(self._output.size // 4, np.nan, np.float32))])

    def apply(self, x: np.ndarray, run: Callable[[int], None]) -> np.ndarray:
        """Multiplies any number of rows. `run(count)` computes those that have been written."""
        out = np.empty((len(x), self._out.width), np.float32)
        for start in range(0, len(x), self.tokens):
            chunk = x[start : start + self.tokens]
            self.write(chunk)
            run(len(chunk))
            out[start : start + self.tokens] = self.read(len(chunk))
        return out

    @property
    def _output(self) -> Range:
        return self._places[self._out]


def tokens_at_once(count: int, projection: Projection, device: Capabilities) -> int:
    row_bytes = 4 * (max(projection.rows, projection.columns) + 128)
    fitting = [n for n in ROW_BUCKETS if n * row_bytes <= device.binding_bytes]
    return bucket(min(count, max(fitting, default=1)))


def in_parts(
    x: np.ndarray,
    projection: Projection,
    grid: Mode | None,
    device: Capabilities,
    multiply: Callable[[np.ndarray, Projection, Mode | None], np.ndarray],
) -> np.ndarray:
    """Multiplies in parts, of which one row of input and of output fits a binding."""
    matrix, transform = projection.matrix, projection.transform
    exact = grid is not None and isinstance(matrix, PackedMatrix) and matrix.scales is None
    out = np.zeros((len(x), projection.rows), np.int32 if exact else np.float32)
    # Only a transform that works block by block can be cut along the columns.
    by_block = transform.agrees_with(InputTransform(transform.act_bits, transform.rotate))
    columns = _MAX_COLUMNS if by_block else projection.columns
    rows = device.binding_bytes // 8 // 64 * 64
    for top in range(0, projection.rows if len(x) else 0, rows):
        band = matrix.row_slice(top, top + rows)
        for left in range(0, projection.columns, columns):
            part = replace(projection, matrix=band.column_slice(left, left + columns), bias=None)
            y = multiply(x[:, left : left + columns], part, grid)
            out[:, top : top + rows] += y.view(out.dtype)
    return out if projection.bias is None else out + projection.bias
