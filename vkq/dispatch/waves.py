"""Packs tasks into waves. Tasks of one wave have no hazard, and a barrier parts two waves."""

from collections import defaultdict
from collections.abc import Sequence

from vkq.dispatch.tasks import Buffer, Range, Task

Wave = list[Task]


def schedule(tasks: Sequence[Task], serial: bool = False) -> list[list[Task]]:
    """Puts each task in the first wave after every earlier task that it conflicts with."""
    return [[task] for task in tasks] if serial else interleave([tasks])


def interleave(microbatches: Sequence[Sequence[Task]], stagger: int = 0) -> list[list[Task]]:
    """Schedules microbatches of tasks into shared waves, with the result of running them in order.

    Microbatch i starts no earlier than wave i * stagger.
    """
    waves: dict[int, list[Task]] = defaultdict(list)
    # The last wave to read and to write each range.
    read: dict[Buffer, dict[Range, int]] = defaultdict(dict)
    written: dict[Buffer, dict[Range, int]] = defaultdict(dict)
    for number, tasks in enumerate(microbatches):
        for task in tasks:
            reads, writes = task.reads, task.writes
            index = number * stagger
            for at, seen in [(at, written) for at in reads + writes] + [
                (at, read) for at in writes
            ]:
                after = (wave + 1 for old, wave in seen[at.buffer].items() if at.overlaps(old))
                index = max([index, *after])
            waves[index].append(task)
            for ranges, seen in (reads, read), (writes, written):
                for at in ranges:
                    seen[at.buffer][at] = max(index, seen[at.buffer].get(at, 0))
    return [waves[index] for index in sorted(waves)]
