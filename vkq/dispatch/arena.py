"""Places scratch buffers in one arena.

Waves come first, and space is reused only in a later wave. So the plan never adds a hazard.
"""

from collections.abc import Sequence

from vkq.dispatch.tasks import Buffer, Task
from vkq.weights.packed import round_up


def scratch_use(waves: Sequence[Sequence[Task]]) -> tuple[list[list[Buffer]], dict[Buffer, int]]:
    """The scratch buffers that each wave binds, once each, and the last wave to bind each."""
    bound = ([at.buffer for task in wave for at in task.reads + task.writes] for wave in waves)
    used = [[buffer for buffer in dict.fromkeys(wave) if buffer.place is None] for wave in bound]
    return used, {buffer: index for index, buffers in enumerate(used) for buffer in buffers}


def plan_scratch(waves: Sequence[Sequence[Task]], alignment: int) -> tuple[dict[Buffer, int], int]:
    """The offset of each scratch buffer, and the size of the arena."""
    used, last_wave = scratch_use(waves)
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for index, buffers in enumerate(used):
        live = [buffer for buffer in live if last_wave[buffer] >= index]
        for buffer in buffers:
            if buffer in offsets:
                continue
            start = 0
            for other in sorted(live, key=offsets.__getitem__):
                if start + buffer.size <= offsets[other]:
                    break
                start = round_up(offsets[other] + other.size, alignment)
            offsets[buffer] = start
            live.append(buffer)
    return offsets, max((start + buffer.size for buffer, start in offsets.items()), default=0)
