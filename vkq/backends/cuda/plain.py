"""The tasks of the ops that hold no matrix and no cache."""

from vkq.backends.cuda.arguments import Out
from vkq.backends.cuda.frame import CudaFrame
from vkq.backends.cuda.tasks import cuda_task
from vkq.dispatch.constants import function_constants, hadamard_constants
from vkq.dispatch.tasks import Range, Task
from vkq.graph.fused import Merge, factor_of
from vkq.graph.ops import Binary, Concat, EmbedPosition, Hadamard, Norm, Rope, Slice, Unary, Value
from vkq.weights.packed import ceil_div, round_up

_THREADS = 256


def unary_tasks(op: Unary, frame: CudaFrame) -> list[Task]:
    return _elementwise(op.function, op.out, frame, frame[op.inputs[0]], constant=op.constant)


def binary_tasks(op: Binary, frame: CudaFrame) -> list[Task]:
    return _elementwise(op.function, op.out, frame, frame[op.inputs[0]], op.inputs[1])


def slice_tasks(op: Slice, frame: CudaFrame) -> list[Task]:
    (source,) = op.inputs
    return _elementwise("slice", op.out, frame, frame[source], source, op.start)


def concat_tasks(op: Concat, frame: CudaFrame) -> list[Task]:
    return _elementwise("concat", op.out, frame, frame[op.inputs[0]], op.inputs[1])


def position_tasks(op: EmbedPosition, table: Range, frame: CudaFrame) -> list[Task]:
    return _elementwise("look_up", op.out, frame, table)


def norm_tasks(op: Norm, table: Range, frame: CudaFrame, gated: bool = False) -> list[Task]:
    """The tasks of a norm. A second input is a residual; or, if `gated`, goes through SiLU."""
    source, *residual = (frame[value] for value in op.inputs)
    constants = {"LENGTH": op.size, "LAYER_NORM": op.bias is not None, "GATE": gated}
    if factor_of(op) != 1:
        constants["SCALED"] = True
    task = cuda_task(
        "normalize",
        constants | function_constants("silu") | {"ADD": bool(residual) and not gated},
        (op.out.width // op.size, frame.tokens, 1),
        min(round_up(ceil_div(op.size, 4), 32), 1024),
        source=source,
        gains=table,
        residual=residual[0] if residual else None,
        step=frame.step,
        out=Out(frame[op.out]),
        eps=float(op.eps),
    )
    return [task]


def rope_tasks(op: Rope, table: Range, frame: CudaFrame) -> list[Task]:
    task = cuda_task(
        "rope",
        {"HEAD_SIZE": op.head_size, "PAIRS": op.pairs},
        (ceil_div(op.out.width, _THREADS), frame.tokens, 1),
        _THREADS,
        source=frame[op.inputs[0]],
        rope_table=table,
        step=frame.step,
        out=Out(frame[op.out]),
        width=op.out.width,
    )
    return [task]


def hadamard_tasks(op: Hadamard, table: Range, frame: CudaFrame) -> list[Task]:
    constants, eps = hadamard_constants(op)
    task = cuda_task(
        "hadamard",
        constants,
        (op.out.width // op.block, frame.tokens, 1),
        _THREADS if constants["NORM"] else 32,
        source=frame[op.inputs[0]],
        table=table,
        step=frame.step,
        out=Out(frame[op.out]),
        eps=eps,
    )
    return [task]


def merge_tasks(op: Merge, frame: CudaFrame) -> list[Task]:
    count, (first, second, residual) = frame.tokens * op.out.width, op.inputs
    task = cuda_task(
        "merge",
        {},
        (ceil_div(count, _THREADS), 1, 1),
        _THREADS,
        first=frame[first],
        second=frame[second],
        residual=frame[residual],
        out=Out(frame[op.out]),
        count=count,
    )
    return [task]


def _elementwise(
    function: str,
    out: Value,
    frame: CudaFrame,
    source: Range,
    operand: Value | None = None,
    constant: float = 0,
) -> list[Task]:
    task = cuda_task(
        "elementwise",
        function_constants(function),
        (ceil_div(out.width, _THREADS), frame.tokens, 1),
        _THREADS,
        source=source,
        operand=operand and frame[operand],
        step=frame.step,
        out=Out(frame[out]),
        width=out.width,
        operand_width=operand.width if operand else 0,
        constant=float(constant),
    )
    return [task]
