"""What speculation costs on a GPU, in plain decode steps. Random weights will do.

\b
    python bench/cycle_cost.py build/qwen35-27b-mtp.gguf --write qwen35-27b --backend vulkan
    python bench/cycle_cost.py llama-8b-Q2_0.gguf --backend cuda

Every time is by the wall clock, with sampling, and with the next step queued ahead. The unit is a
step of the model alone, with no drafter loaded.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
from synthetic_qwen import QWEN_SHAPES, write_qwen

from vkq.backends.base import NOT_FINITE, PAGE, StateSlots, Step
from vkq.cli import options
from vkq.cli.loading import open_loader, start
from vkq.dispatch.rows import run_table
from vkq.dispatch.runner import DeviceRunner
from vkq.dispatch.speculation import Speculation
from vkq.errors import Error
from vkq.tools.speed import SAMPLING, warm_median

_MOST_ROWS = 8
Runner = DeviceRunner[Any]


def step_at(runner: Runner, position: int, rows: int, source: int = 0) -> Step:
    positions = np.arange(position, position + rows, dtype=np.int32)
    table = np.arange(runner.device.lowering.shape.pages, dtype=np.int32)[None]
    tokens, slots = positions * 31 % runner.model.graph.vocabulary, StateSlots(source, 1, 2)
    return Step(tokens, 0 * positions, positions, table, {0: slots})


def fill(runner: Runner, depth: int) -> None:
    """Runs a prompt, and leaves its recurrent state in slot 0, which no timed step writes."""
    for position in range(0, depth, runner.max_rows):
        step = step_at(runner, position, min(depth - position, runner.max_rows))
        runner.forward(Step(step.tokens, step.sequences, step.positions, step.page_table))


def plain_steps(runner: Runner, depth: int, count: int) -> Iterator[object]:
    runner.forward(step_at(runner, depth, 1))
    return runner.generate([0], [SAMPLING], count + 2)


def cycles(runner: Runner, depth: int, drafts: int) -> Iterator[object]:
    end = runner.device.lowering.shape.context
    return runner.speculate(Speculation(step_at(runner, depth, 1), drafts, SAMPLING, end))


def wide_steps(runner: Runner, depth: int, rows: int) -> Callable[[], Iterator[object]]:
    """Steps of one sequence's consecutive tokens, each of which is sampled after."""
    key, lowering = runner.step_key("decode", rows, depth + rows, True), runner.device.lowering
    program = runner.device.record(key, lambda _: runner.waves("decode", rows, depth + rows, True))

    def steps() -> Iterator[object]:
        runner.forward(step := step_at(runner, depth, rows))
        list(runner.generate(range(rows), [SAMPLING] * rows, 1))
        if runner.model.is_recurrent:  # the sampler moves the rows on, and they must stay one run
            runs = run_table(step, 1)
            runs[0, 1] = lowering.shape.context
            lowering.memory.write([(lowering.runs, runs)])
        fences = deque([program.start(depth)])
        try:
            while True:
                fences.append(program.start(depth))
                program.wait(fences.popleft())
                yield
        finally:
            program.wait(fences.pop())

    return steps


def milliseconds(begin: Callable[[], Any], count: int, repeats: int) -> float:
    def measure() -> float:
        with closing(begin()) as steps:
            if NOT_FINITE in (next(steps) or ()):
                raise click.ClickException("the model's logits are not finite")
            began = time.perf_counter()
            deque(islice(steps, count), 0)
            return 1000 * (time.perf_counter() - began) / count

    return warm_median(measure, repeats)


def measure(model: str, depth: int, count: int, repeats: int, **settings: Any) -> dict[str, Any]:
    settings["context"] = depth + _MOST_ROWS * (count + 4) + PAGE
    times: dict[str, float] = {}

    def timed(name: str, begin: Callable[[], Any]) -> None:
        times[name] = milliseconds(begin, count, repeats)
        click.echo(f"{name}: {times[name]:.3f} ms, {times[name] / times['step']:.2f}×", err=True)

    with open_loader(model, draft="none", **settings) as loader:
        if not isinstance(runner := start(loader).runner, DeviceRunner):
            raise click.UsageError("this times a GPU: give --backend vulkan or cuda")
        device = f"{loader.backend.name} on {loader.backend.device}"
        fill(runner, depth)
        timed("step", lambda: plain_steps(runner, depth, count))
        for rows in 2, 4, _MOST_ROWS:
            timed(f"step_of_{rows}", wide_steps(runner, depth, rows))
    with open_loader(model, draft="auto", **settings) as loader:
        if loader.has_drafter and isinstance(runner := start(loader).runner, DeviceRunner):
            fill(runner, depth)
            timed("step_with_mtp_loaded", lambda: plain_steps(runner, depth, count))
            for drafts in 1, 3, 7:
                timed(f"cycle_of_{drafts}", lambda drafts=drafts: cycles(runner, depth, drafts))
    costs = {name: ms / times["step"] for name, ms in times.items() if name != "step"}
    return {"device": device, "depth": depth, "step_ms": times["step"], **costs}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.option("--write", type=click.Choice(list(QWEN_SHAPES)), help="First, unless MODEL exists.")
@click.option("--depth", "-d", default=16, type=click.IntRange(1), help="Tokens in the cache.")
@click.option("--count", "-n", default=48, type=click.IntRange(1), help="Steps in a timing.")
@click.option("--repeats", "-r", default=5, type=click.IntRange(1), help="For each median.")
@click.option("--kv-bits", default=16, help="Of the KV cache: 16 or 8.")
@options.device_options
def main(model: str, write: str | None, **settings: Any) -> None:
    if write and not (path := Path(model)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_qwen(partial := path.with_suffix(".partial"), QWEN_SHAPES[write])
        partial.replace(path)
    try:
        click.echo(json.dumps(measure(model, **settings)))
    except Error as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
