"""For one token, runs attention and the output projection after it as one task.

Each head adds its share to the residual, which is in fixed point until the next matmul adds to it.
"""

from collections import defaultdict
from collections.abc import Iterator

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.families import GENERAL
from vkq.backends.spirv.tasks import Constants, bindings_of, changed, push_of, spirv_task
from vkq.dispatch.tasks import Buffer, Range, Task, scratch
from vkq.weights.packed import ceil_div

_THREADS, _SUBGROUP, _HEAD_SIZE = 1024, 32, 128
_MAX_HEADS = 126  # and the residual: see fixed_point.glsl
_MAX_PLANES = 2  # more would not fit in the registers beside attention
_ADD = 1  # as epilogue.glsl has it
_NOT_FOR_READERS = ("PERMUTE", "UNMERGED", "EXPERT_ROWS", "ROTATED_BLOCKS")
_NOT_FOR_OUTPUTS = (
    *_NOT_FOR_READERS,
    *("NORM", "TOKEN_SCALE", "WIDE_BLOCKS", "BIAS", "HIGH_BITS", "GRID_COLUMNS"),
)


def fuse_attention_output(tasks: list[Task], device: Capabilities) -> list[Task]:
    is_large = device.threads >= _THREADS and device.subgroup == _SUBGROUP
    if not (is_large and device.is_gpu and device.family == GENERAL):
        return tasks
    users = defaultdict[Buffer, list[Task]](list)
    for task in tasks:
        for at in task.reads + task.writes:
            if at.buffer.place is None:  # any other may be read after these tasks
                users[at.buffer].append(task)
    new: dict[Task, list[Task]] = {}
    for matmul in tasks:
        if matmul in new or not _is_output(matmul):
            continue
        own = bindings_of(matmul)
        before = [task for task in users[own["source"].buffer] if task is not matmul]
        if len(before) != 1 or not _can_fuse(before[0], matmul, device):
            continue
        sums = scratch(8 * matmul.arguments["rows"])
        after = [task for task in users[own["result"].buffer] if task is not matmul]
        readers = {task: _reading(task, own["result"], sums) for task in after}
        if readers and all(readers.values()) and not any(task in new for task in after):
            new |= {before[0]: [], matmul: [*_fused(before[0], matmul, sums)], **readers}
    return [one for task in tasks for one in new.get(task, [task])]


def _is_one_token(task: Task, without: tuple[str, ...]) -> bool:
    own = task.constants
    return task.kernel == "decode_fused" and own["TOKENS"] == 1 and not any(map(own.get, without))


def _is_output(task: Task) -> bool:
    own = task.constants
    return (
        _is_one_token(task, _NOT_FOR_OUTPUTS)
        and own["EPILOGUE"] == _ADD
        and own["MAX_PLANES"] <= _MAX_PLANES
        and task.arguments["rows"] == task.arguments["out_stride"]  # so there is one shard
    )


def _can_fuse(attention: Task, matmul: Task, device: Capabilities) -> bool:
    own = attention.constants
    if attention.kernel == "attention_subgroup":
        if own["BYTES"] or own.get("SINKS") or own["SHARD_HEADS"] != own["KV_HEADS"]:
            return False
    elif attention.kernel != "attention_combine":
        return False
    return (
        attention.arguments["result"] == matmul.arguments["source"]
        and own["HEAD_SIZE"] == matmul.constants["WIDTH"] == _HEAD_SIZE
        and own["QUERY_HEADS"] <= _MAX_HEADS
        and own["QUERY_HEADS"] * ceil_div(matmul.arguments["rows"], _THREADS) <= device.units
    )


def _fused(attention: Task, matmul: Task, sums: Range) -> Iterator[Task]:
    rows, own, given = matmul.arguments["rows"], bindings_of(matmul), attention.arguments
    yield spirv_task(
        "to_fixed_point",
        {"THREADS": 256, "ROWS": rows},
        {"residual": own["operand"], "result": sums},
        (ceil_div(rows, 256), 1, 1),
    )
    constants: Constants = {**matmul.constants, "THREADS": _THREADS, "LANES": _SUBGROUP}
    names = "QUERY_HEADS", "KV_HEADS", "SPLITS", "WINDOW", "CAP"
    constants |= {name: attention.constants[name] for name in names if name in attention.constants}
    bindings = {name: at for name, at in own.items() if name in ("weights", "transform")}
    push = push_of(matmul)
    if combines := attention.kernel == "attention_combine":
        bindings["source"] = given["shares"]
    else:
        bindings |= {"source": given["query"]} | {n: given[n] for n in ("step", "cache", "pages")}
        constants |= {name.upper(): given[name] for name in ("pages_per_sequence", "scale")}
        push["values_at"] = given["values_at"]
    yield spirv_task(
        "attention_output",
        constants,
        bindings | {"result": sums},
        (ceil_div(rows, _THREADS), int(constants["QUERY_HEADS"]), 1),
        push,
        matmul.label.replace("decode_fused", "attention_output"),
        (matmul if combines else attention).cost,
    )


def _reading(task: Task, residual: Range, sums: Range) -> list[Task]:
    """The task as it reads the residual in fixed point, or nothing if it cannot."""
    bound = {name: at for name, at in bindings_of(task).items() if at.buffer is residual.buffer}
    if not _is_one_token(task, _NOT_FOR_READERS):
        return []
    if bound == {"source": residual} and task.constants["INPUTS"] % task.constants["WIDTH"] == 0:
        return [changed(task, {"FIXED_INPUT": True}, source=sums)]
    if bound == {"operand": residual} and task.constants["EPILOGUE"] == _ADD:
        return [changed(task, {"FIXED_OPERAND": True}, operand=sums)]
    return []
