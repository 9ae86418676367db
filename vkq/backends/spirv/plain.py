"""The tasks of the ops that hold no matrix and no cache."""

from vkq.backends.spirv.frame import SpirvFrame
from vkq.backends.spirv.tasks import Constants, spirv_task
from vkq.dispatch.constants import function_constants, hadamard_constants
from vkq.dispatch.tasks import Range, Task
from vkq.graph.fused import Merge, factor_of
from vkq.graph.ops import Binary, Concat, EmbedPosition, Hadamard, Norm, Rope, Slice, Unary, Value
from vkq.weights.packed import ceil_div

_THREADS = 64


def unary_tasks(op: Unary, frame: SpirvFrame) -> list[Task]:
    bindings = {"source": frame[op.inputs[0]]}
    return _elementwise(op.function, op.out, frame, bindings, {"constant": float(op.constant)})


def binary_tasks(op: Binary | Concat, frame: SpirvFrame) -> list[Task]:
    source, operand = op.inputs
    bindings = {"source": frame[source], "operand": frame[operand]}
    push: Constants = {"operand_stride": frame.stride(operand), "operand_width": operand.width}
    function = op.function if isinstance(op, Binary) else "concat"
    return _elementwise(function, op.out, frame, bindings, push)


def slice_tasks(op: Slice, frame: SpirvFrame) -> list[Task]:
    (source,) = op.inputs
    push: Constants = {"operand_stride": frame.stride(source), "constant": float(op.start)}
    return _elementwise("slice", op.out, frame, {"source": frame[source]}, push)


def position_tasks(op: EmbedPosition, table: Range, frame: SpirvFrame) -> list[Task]:
    return _elementwise("look_up", op.out, frame, {"source": table}, {})


def norm_tasks(op: Norm, table: Range, frame: SpirvFrame, gated: bool = False) -> list[Task]:
    """The tasks of a norm. A second input is a residual; or, if `gated`, goes through SiLU."""
    bindings = {"step": frame.step, "gains": table, "result": frame[op.out]}
    bindings |= {name: frame[v] for name, v in zip(("source", "residual"), op.inputs, strict=False)}
    wanted = 1 << (ceil_div(op.size, 4) - 1).bit_length()
    constants = {
        "THREADS": max(min(wanted, frame.caps.threads, 256), _THREADS),
        "SIZE": op.size,
        "LAYER_NORM": op.bias is not None,
        "ADD": "residual" in bindings and not gated,
    }
    if gated:
        constants["GATE"] = True
    if factor_of(op) != 1:
        constants["SCALED"] = True
    push: Constants = {"stride": frame.stride(op.out), "eps": float(op.eps)}
    grid = op.out.width // op.size, frame.tokens, 1
    return [spirv_task("norm", constants, bindings, grid, push)]


def rope_tasks(op: Rope, table: Range, frame: SpirvFrame) -> list[Task]:
    constants = {"THREADS": _THREADS, "HEAD_SIZE": op.head_size, "PAIRS": op.pairs}
    bindings = {"step": frame.step, "source": frame[op.inputs[0]], "rope_table": table}
    bindings["result"] = frame[op.out]
    push = {"width": op.out.width, "stride": frame.stride(op.out)}
    grid = ceil_div(op.out.width, _THREADS), frame.tokens, 1
    return [spirv_task("rope", constants, bindings, grid, push)]


def hadamard_tasks(op: Hadamard, table: Range, frame: SpirvFrame) -> list[Task]:
    constants, eps = hadamard_constants(op)
    constants["THREADS"] = min(
        max(op.block // 4, _THREADS), 256 if frame.caps.threads >= 256 else 64
    )
    bindings = {"step": frame.step, "source": frame[op.inputs[0]], "table": table}
    bindings["result"] = frame[op.out]
    grid = op.out.width // op.block, frame.tokens, 1
    return [spirv_task("hadamard", constants, bindings, grid, {"eps": eps})]


def merge_tasks(op: Merge, frame: SpirvFrame) -> list[Task]:
    names, quads = ("first", "second", "residual", "result"), frame.stride(op.out) // 4
    bindings = {name: frame[v] for name, v in zip(names, (*op.inputs, op.out), strict=True)}
    grid = ceil_div(quads, _THREADS), frame.tokens, 1
    return [spirv_task("merge", {"THREADS": _THREADS}, bindings, grid, {"quads": quads})]


def _elementwise(
    function: str, out: Value, frame: SpirvFrame, bindings: dict[str, Range], push: Constants
) -> list[Task]:
    task = spirv_task(
        "elementwise",
        function_constants(function) | {"THREADS": _THREADS},
        bindings | {"step": frame.step, "result": frame[out]},
        (ceil_div(out.width, _THREADS), frame.tokens, 1),
        push | {"width": out.width, "stride": frame.stride(out)},
        label=function,
    )
    return [task]
