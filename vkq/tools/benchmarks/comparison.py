"""Times several schedules of the same work against its serial order."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from vkq.backends.vulkan.program import Program
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.waves import Wave
from vkq.errors import DeviceError
from vkq.tools import speed

SERIAL = "serial"


@dataclass(frozen=True)
class Result:
    """The timing of one schedule. The fields' names are keys of the command's JSON."""

    arrangement: str  # the schedule's name
    waves: int
    microseconds: float  # the median
    overlap: float  # 1 - its time / the serial order's
    speed_up: float
    spread: float  # the interquartile range of the overlap, over the rounds


@dataclass(frozen=True)
class Comparison:
    """Schedules of the same work, which must all give the serial order's results."""

    space: Workspace
    schedules: Mapping[str, list[Wave]]  # `SERIAL` is one of them
    # `outputs(run)` spoils what earlier runs left, calls `run`, and reads the float results.
    outputs: Callable[[Callable[[], None]], np.ndarray]
    reset: Callable[[], None] = lambda: None  # comes before every run

    def measure(self, rounds: int) -> list[Result]:
        with ExitStack() as stack:
            programs = {
                name: stack.enter_context(closing(self.space.program(waves, len(waves))))
                for name, waves in self.schedules.items()
            }
            self._check(programs)
            self._warm_up(programs[SERIAL])
            times: dict[str, list[float]] = {name: [] for name in programs}
            for _ in range(rounds):  # the schedules alternate, to share any drift
                for name, program in programs.items():
                    self.reset()
                    times[name].append(program.timed_run().sum())
        serial, results = np.array(times[SERIAL]), []
        for name, own in times.items():
            share = float(np.median(own) / np.median(serial))
            spread = float(np.subtract(*np.percentile(own / serial, [75, 25])))
            waves, microseconds = len(self.schedules[name]), float(np.median(own)) * 1e6
            results.append(Result(name, waves, microseconds, 1 - share, 1 / share, spread))
        return results

    def _check(self, programs: Mapping[str, Program]) -> None:
        wanted = self.outputs(programs[SERIAL].run)
        if not np.isfinite(wanted).all():
            raise DeviceError("the serial order gave results that are not finite")
        for name, program in programs.items():
            if name != SERIAL and self.outputs(program.run).tobytes() != wanted.tobytes():
                raise DeviceError(f"the results of '{name}' differ from the serial order's")

    def _warm_up(self, program: Program) -> None:
        deadline = time.perf_counter() + speed.WARM_UP_SECONDS
        while self.space.device.capabilities.is_gpu and time.perf_counter() < deadline:
            self.reset()
            program.run()
