"""A matmul outside any model, on memory that the caller owns."""

import numpy as np

from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.launch import Pointer
from vkq.backends.cuda.matmul import Chooser, CudaMatmul, CudaWeights
from vkq.backends.cuda.memory import Heap, pointer_to, range_at
from vkq.backends.cuda.problem import F32, I8
from vkq.backends.cuda.tasks import Program
from vkq.dispatch.waves import schedule
from vkq.graph.fused import FusedMatmul
from vkq.graph.ops import Value
from vkq.weights.modes import Mode
from vkq.weights.projection import Projection
from vkq.weights.transform import INT8

_MAX_TOKENS = 4096


class StandaloneMatmul:
    """A projection on the device. With `integers` its input is int8."""

    def __init__(
        self,
        heap: Heap,
        projection: Projection,
        inputs: int,
        integers: bool,
        weights: CudaWeights | None = None,
    ) -> None:
        self._heap, self._integers = heap, integers
        self._source, self._out = Value(inputs), Value(projection.rows)
        self.loaded = CudaMatmul(
            FusedMatmul((self._source,), self._out, (projection,)), heap, integers, weights
        )

    def frame(
        self, x: Pointer, out: Pointer, tokens: int, source_type: int = F32, out_type: int = F32
    ) -> CudaFrame:
        """A frame for this memory.

        `x` starts at a multiple of 16 bytes. An exact matmul's F32 holds int32.
        """
        places = {self._source: range_at(x), self._out: range_at(out)}
        source_type = I8 if self._integers else source_type
        return CudaFrame(tokens, None, places, source_type=source_type, out_type=out_type)

    def program(self, frame: CudaFrame, choose: Chooser) -> Program:
        return Program(schedule(self.loaded.tasks(frame, choose)))

    def apply(self, x: np.ndarray, choose: Chooser, grid: Mode = INT8) -> np.ndarray:
        """Multiplies an array on the host, and returns the result there."""
        heap, out = self._heap, np.empty((len(x), self._out.width), np.float32)
        for start in range(0, len(x), _MAX_TOKENS):
            rows = x[start : start + _MAX_TOKENS].astype(np.int8 if self._integers else np.float32)
            source, result = heap.upload([rows]), heap.allocate(4 * len(rows) * self._out.width)
            frame = self.frame(pointer_to(source), pointer_to(result), len(rows))
            frame.grid = grid
            program = self.program(frame, choose)
            for work in program.works(pointer_to(heap.allocate(program.scratch_bytes)), False):
                heap.device.run(work)
            out[start : start + len(rows)] = (
                heap.read(result).view(np.float32).reshape(len(rows), -1)
            )
        return out
