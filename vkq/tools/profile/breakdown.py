"""Where a step's time goes: each kernel, the barriers, and the host."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vkq.backends.vulkan.device import VulkanRunner
from vkq.backends.vulkan.workspace import Workspace
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.waves import Wave
from vkq.engine import Engine
from vkq.tools.profile.ceilings import Ceilings
from vkq.tools.profile.trace import write_trace
from vkq.tools.speed import SAMPLING, random_prompt

_SECONDS = 0.6  # of runs, for each measurement


@dataclass(frozen=True)
class Part:
    name: str
    count: int
    seconds: float
    bytes_read: int = 0
    operations: int = 0


@dataclass(frozen=True)
class Timed:
    wave: Wave
    seconds: float
    live: float  # the share of the recorded rows that hold a token
    seen: float  # positions that a row attends to, on average


def allocated_bytes(engine: Engine) -> int:
    """The device memory that the engine's weights, KV cache and activations take."""
    return _vulkan_runner(engine).device.space.heap.allocated


def time_steps(engine: Engine, prompt: int, position: int | None) -> dict[str, list[Timed]]:
    """The timed waves of a prefill of `prompt` tokens, and of a decode at `position`, if any."""
    timed = {"prefill": time_prefill(engine, prompt)} if prompt else {}
    return timed if position is None else timed | {"decode": time_decode(engine, position)}


def write_steps(path: Path, device: str, timed: Mapping[str, list[Timed]]) -> None:
    """Writes the result of `time_steps` as a trace."""
    runs = {phase: [(one.wave, one.seconds) for one in waves] for phase, waves in timed.items()}
    write_trace(path, device, runs)


def time_decode(engine: Engine, position: int) -> list[Timed]:
    """The waves of one token at this position."""
    runner = _vulkan_runner(engine)
    list(engine.generate(random_prompt(engine, position + 1), SAMPLING, 1))
    waves = runner.waves("decode", 1, position + 1)
    times = time_waves(runner.device.space, waves, partial(runner.restore_rows, [-1]))
    return [Timed(w, t, 1, position + 1) for w, t in zip(waves, times, strict=True)]


def time_prefill(engine: Engine, tokens: int) -> list[Timed]:
    """The waves of a whole prompt, step by step, and of its first token."""
    runner, prompt, timed = _vulkan_runner(engine), random_prompt(engine, tokens), []
    engine.reset()
    for start in range(0, tokens, runner.max_rows):
        stop = min(start + runner.max_rows, tokens)
        list(engine.generate(prompt[:stop], SAMPLING, 1))  # runs just this chunk
        rows = stop - start
        steps = [(runner.waves("body", rows, stop, True), range(rows))]
        if stop == tokens:
            steps.append((runner.waves("sample", 1), range(rows - 1, rows)))
        for waves, live in steps:
            times = time_waves(runner.device.space, waves, partial(runner.restore_rows, live))
            seen = (start + stop + 1) / 2
            share = len(live) / runner.step_key("body", len(live)).rows
            timed += [Timed(w, t, share, seen) for w, t in zip(waves, times, strict=True)]
    return timed


def _vulkan_runner(engine: Engine) -> VulkanRunner:
    assert isinstance(engine.runner, DeviceRunner)
    return engine.runner


def time_waves(space: Workspace, waves: list[Wave], reset: Callable[[], None]) -> np.ndarray:
    """Each wave's seconds, less the cost of its timestamp, which a run without them shows."""
    medians = []
    for stamp_every in 1, len(waves):
        with closing(space.program(waves, stamp_every)) as program:
            runs: list[np.ndarray] = []
            deadline = time.perf_counter() + _SECONDS
            while len(runs) < 3 or time.perf_counter() < deadline:
                reset()  # sampling moves the rows on
                runs.append(program.timed_run())
            medians.append(np.median(runs[len(runs) // 3 :], axis=0))  # the first third warms up
    stamped, plain = medians
    times: np.ndarray = np.maximum(stamped - max(stamped.sum() - plain.sum(), 0) / len(waves), 0)
    return times


def summarize(timed: list[Timed], wall: float, ceilings: Ceilings) -> list[Part]:
    """The time of each kernel, the barriers and the host. `wall` is the work's wall-clock time."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    barriers = 0.0
    for one in timed:
        barrier = min(ceilings.barrier_seconds, one.seconds)
        barriers += barrier
        read = multiplies = 0.0
        for task in one.wave:
            positions = one.seen if task.cost.per_position else 1
            read += task.cost.bytes_read * positions
            rows = task.cost.rows * one.live
            multiplies += task.cost.multiplies_per_row * rows * positions
        name = " + ".join(dict.fromkeys(task.label for task in one.wave))
        totals[name] += 1, one.seconds - barrier, read, 2 * multiplies
    parts = [Part(name, int(n), s, int(b), int(o)) for name, (n, s, b, o) in totals.items()]
    host = max(wall - sum(one.seconds for one in timed), 0)
    parts.sort(key=lambda part: -part.seconds)
    return [*parts, Part("barriers", len(timed), barriers), Part("host", 1, host)]
