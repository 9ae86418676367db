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
MIN_ROUNDS = 3  # fewer say nothing of the noise
# An idle H100's spreads are at most 2% of the time, and mostly under 0.5%.
_SMALL_SPREAD, _LARGE_SPREAD = 0.03, 0.1


@dataclass(frozen=True)
class Result:
    """The timing of one schedule. The fields' names are keys of the command's JSON."""

    arrangement: str  # the schedule's name
    waves: int
    microseconds: float  # the median
    overlap: float  # 1 - its time / the serial order's
    speed_up: float
    spread: float  # the interquartile range of the overlap, over the rounds
    speed_up_quartiles: tuple[float, float] = (1, 1)
    noisy: bool = False  # whether the spread swamps the result


def summarize(name: str, waves: int, own: np.ndarray, serial: np.ndarray) -> Result:
    """The result of a schedule, from its seconds and the serial order's in each round."""
    share = float(np.median(own) / np.median(serial))
    spread = float(np.ptp(np.percentile(own / serial, [25, 75])))
    # Only the quartiles of every time against every other are sure to hold the medians' ratio.
    low, high = np.percentile(np.divide.outer(own, serial), [25, 75]).tolist()
    hides_gain = spread > max(abs(1 - share), _SMALL_SPREAD)
    noisy = len(own) < MIN_ROUNDS or hides_gain or spread > _LARGE_SPREAD * share
    return Result(
        name,
        waves,
        microseconds=float(np.median(own)) * 1e6,
        overlap=1 - share,
        speed_up=1 / share,
        spread=spread,
        speed_up_quartiles=(1 / high, 1 / low),
        noisy=noisy and name != SERIAL,
    )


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
        return [
            summarize(name, len(self.schedules[name]), np.array(own), np.array(times[SERIAL]))
            for name, own in times.items()
        ]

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
