"""Float weights, which cuBLAS multiplies unless the matmul is small."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from vkq.backends.cuda.arguments import Out
from vkq.backends.cuda.launch import Kernel, Launch
from vkq.backends.cuda.memory import Heap, pointer_to
from vkq.backends.cuda.problem import (
    BF16,
    F16,
    F32,
    TYPE_BYTES,
    MatmulProblem,
    epilogue_task,
    prepare_task,
    spread,
)
from vkq.backends.cuda.tasks import cuda_task, gemm_task
from vkq.dispatch.tasks import Range, Task, scratch
from vkq.errors import ModelError
from vkq.weights.dense import DenseMatrix
from vkq.weights.packed import ceil_div, round_up
from vkq.weights.projection import DensePrecision, Projection

_TYPES = {"float32": F32, "float16": F16, "uint16": BF16}
_WEIGHTS_AT_ONCE = 1 << 20
# Up to these sizes, a model's matmul takes less time than cuBLAS's extra launches.
_MAX_SHORT_ROWS, _MAX_SHORT_COLUMNS, _MAX_SHORT_TOKENS = 512, 8192, 32
_THREADS = 256


@dataclass(frozen=True)
class DenseWeights:
    """The plan for a dense matmul. Rows and columns are padded, as the fast kernels need."""

    at: Range
    rows: int
    precision: DensePrecision

    @property
    def type(self) -> int:
        return F16 if self.precision == "fp16" else F32

    def tasks(self, problem: MatmulProblem) -> list[Task]:
        few = problem.rows <= _MAX_SHORT_ROWS and problem.tokens <= _MAX_SHORT_TOKENS
        if problem.step and few and problem.padded_columns <= _MAX_SHORT_COLUMNS:
            return [self._short_task(problem)]
        before, prepared = prepare_task(problem)
        sums = scratch(4 * problem.tokens * self.rows)
        multiply = gemm_task(
            a=prepared.values,
            b=self.at,
            out=Out(sums),
            m=problem.tokens,
            n=self.rows,
            k=problem.padded_columns,
            precision=self.precision,
            transpose_b=True,
        )
        return [before, multiply, epilogue_task(problem, sums, self.rows, prepared)]

    def _short_task(self, problem: MatmulProblem) -> Task:
        (constants, pairs), in_block = problem.paired(16), 2 if problem.tokens <= 2 else 4
        constants |= spread(problem, _THREADS, problem.format.blocks)
        constants |= {"FORM": F32, "TOKEN_SCALE": False, "ELEMENT": self.type, "PAIRS": in_block}
        return cuda_task(
            "decode_floats",
            constants,
            (ceil_div(pairs, in_block), problem.tokens, 1),
            _THREADS,
            weights=self.at,
            input=problem.input,
            epi=problem.epilogue,
        )


def upload_dense(projections: Sequence[Projection], heap: Heap) -> DenseWeights:
    """Uploads the projections, stacked. The GPU converts their type, as NumPy is slow at it."""
    device, columns, precision = heap.device, projections[0].columns, projections[0].precision
    rows, stride = (
        round_up(sum(p.rows for p in projections), 8),
        round_up(columns, DenseMatrix.width),
    )
    kind = F16 if precision == "fp16" else F32
    row_bytes, at_once = stride * TYPE_BYTES[kind], max(_WEIGHTS_AT_ONCE // columns, 1)
    weights = DenseWeights(heap.zeros(rows * row_bytes), rows, precision)
    to = pointer_to(weights.at)
    with closing(Heap(device)) as passing:
        staging, overflowed = pointer_to(passing.allocate(4 * at_once * columns)), passing.zeros(4)
        for projection in projections:
            assert isinstance(projection.matrix, DenseMatrix)
            source = _TYPES[projection.matrix.data.dtype.name]
            kernel = Kernel.of("convert", THREADS=256, SOURCE_TYPE=source, OUT_TYPE=kind)
            for top in range(0, projection.rows, at_once):
                data = projection.matrix.row_slice(top, top + at_once).data
                device.write(staging, data)
                arguments = staging, columns, to, stride, pointer_to(overflowed)
                device.run(Launch(kernel, (len(data), 1, 1), 256, arguments))
                to += len(data) * row_bytes
            if np.any(passing.read(overflowed)):
                raise ModelError(
                    f"{projection.name} holds a weight too large for 16 bits: "
                    f"add --precision {projection.name}=tf32, or quantize the model"
                )
    return weights
