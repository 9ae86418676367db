"""Moves the start of a gated MLP's rotation from the down projection to the matmul before it.

In decode, every workgroup of a matmul transforms the whole input. The matmul that makes that input
can apply its gains, and the stages within each 16 values, just once.
"""

from collections import Counter
from itertools import pairwise

from vkq.backends.spirv.capabilities import Capabilities
from vkq.backends.spirv.tasks import bindings_of, changed
from vkq.dispatch.tasks import Task

_VALUES, _GATE_PAIRS = 16, 3  # as epilogue.glsl has them
_IN_THE_WAY = ("NORM", "LAYER_NORM", "PERMUTE", "UNMERGED", "EXPERT_ROWS")


def start_rotations_early(tasks: list[Task], device: Capabilities) -> list[Task]:
    if not device.is_gpu or device.subgroup < _VALUES:
        return tasks
    uses = Counter(at.buffer for task in tasks for at in task.reads + task.writes)
    new: dict[Task, Task] = {}
    for gate, down in pairwise(tasks):
        if not (_can_start(gate) and _can_finish(down)):
            continue
        between, own = bindings_of(gate)["result"], bindings_of(down)
        if own["source"] == between and uses[between.buffer] == 2:
            new[gate] = changed(gate, {"STARTS_ROTATION": True}, operand=own["transform"])
            new[down] = changed(down, {"ROTATION_STARTED": True, "GAIN": False})
    return [new.get(task, task) for task in tasks]


def _can_start(task: Task) -> bool:
    own = task.constants
    if not _is_one_token(task) or "EXPERT_ROWS" in own:
        return False
    return own["EPILOGUE"] == _GATE_PAIRS and own["PAIRS"] % _VALUES == 0


def _can_finish(task: Task) -> bool:
    own = task.constants
    if not _is_one_token(task) or any(own.get(name) for name in _IN_THE_WAY):
        return False
    return bool(own["ROTATE"] and own["GAIN"] and own["INPUTS"] % _VALUES == 0)


def _is_one_token(task: Task) -> bool:
    return task.kernel.startswith("decode_fused") and task.constants["TOKENS"] == 1
