"""Cuts a step into submissions that are short enough for a driver's watchdog.

Work is counted in multiplies. How much of it fits in a submission is learnt by timing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vkq.backends.spirv.pipelines import pipeline
from vkq.dispatch.tasks import Task
from vkq.dispatch.waves import Wave

TARGET_SECONDS = 0.1  # the strictest watchdogs, the Raspberry Pi's and Adreno's, allow 0.5
SLACK = 1.5  # a step that is only this much over the target stays whole
MIN_WORK = 4e6  # a delay that is not the work's, such as a late compile, must not cut finer
_MAX_GROWTH = 8  # a short submission says little about a long one
_ATTENTION_WEIGHT = 4  # its multiplies are of floats, and a product's are packed
_WORK_OF_A_THREAD = 16  # in a task that states no cost

Triple = tuple[int, int, int]


class Pace:
    """How much work takes about TARGET_SECONDS."""

    def __init__(self, first_budget: float) -> None:
        self.budget = first_budget
        self._work = self._seconds = 0.0  # sums in which older submissions count for less

    def observe(self, work: float, seconds: float) -> None:
        self._work = self._work / 2 + work
        self._seconds = self._seconds / 2 + max(seconds, 1e-6)
        measured = TARGET_SECONDS * self._work / self._seconds
        self.budget = max(min(measured, max(self.budget, _MAX_GROWTH * work)), MIN_WORK)


def work_of(task: Task, positions: float) -> float:
    """A task's work, in multiplies. `positions` is how many a row attends to."""
    work: float = task.cost.rows * task.cost.multiplies_per_row
    if task.cost.per_position:
        return _ATTENTION_WEIGHT * work * min(positions, task.constants.get("WINDOW") or positions)
    return work or math.prod(task.grid) * task.constants.get("THREADS", 1) * _WORK_OF_A_THREAD


@dataclass(frozen=True)
class Part:
    """A box of a task's workgroups."""

    task: Task
    wave: int
    first: Triple
    groups: Triple
    ends_wave: bool


def whole(waves: Sequence[Wave]) -> list[Part]:
    return [
        Part(task, index, (0, 0, 0), task.grid, place == len(wave))
        for index, wave in enumerate(waves)
        for place, task in enumerate(wave, 1)
    ]


class Cutter:
    """Hands out a step in order, a budget at a time.

    A task is split only if it is over the budget by itself, and never into runs of fewer than
    `fewest_groups` workgroups, which would leave the device idle and save no time.
    """

    def __init__(self, parts: Sequence[Part], positions: float, fewest_groups: float) -> None:
        self._parts, self._positions, self._fewest = parts, positions, fewest_groups
        self._next = self._taken = 0  # the next task, and how many of its workgroups have gone

    @property
    def done(self) -> bool:
        return self._next == len(self._parts)

    def take(self, budget: float) -> tuple[list[Part], float]:
        """The next segment, and its work."""
        segment: list[Part] = []
        spent = 0.0
        while not self.done:
            part = self._parts[self._next]
            total, work = math.prod(part.groups), work_of(part.task, self._positions)
            count = left = total - self._taken
            if spent + work * left / max(total, 1) > budget:
                if segment:
                    break
                count = self._run_length(part.task, left, total * budget / work)
            segment += [part] if count == total else _boxes(part, self._taken, self._taken + count)
            spent += work * count / max(total, 1)
            if count < left:
                self._taken += count
                break
            self._next, self._taken = self._next + 1, 0
        return segment, spent

    def _run_length(self, task: Task, left: int, wanted: float) -> int:
        # A shader that reads the number of workgroups on an axis must get all of that axis.
        granule = math.prod(task.grid[min(pipeline(task.kernel).counted_axes, default=3) :])
        wanted = max(wanted, self._fewest, granule)
        return left if left < wanted + self._fewest else int(wanted) // granule * granule


def _boxes(part: Part, start: int, stop: int) -> Iterator[Part]:
    """Yields the boxes that cover a run of workgroups.

    These are numbered with x slowest. Tokens lie along y or z and cost unequal time, so in this
    order every run has its share of each.
    """
    _, ys, zs = part.groups
    while start < stop:
        x, y, z, left = start // (ys * zs), start // zs % ys, start % zs, stop - start
        if z or left < zs:
            groups = 1, 1, min(zs - z, left)
        elif y or left < ys * zs:
            groups = 1, min(ys - y, left // zs), zs
        else:
            groups = left // (ys * zs), ys, zs
        start += math.prod(groups)
        last = start == math.prod(part.groups)
        yield Part(part.task, part.wave, (x, y, z), groups, part.ends_wave and last)
