"""`vkq bench overlap`: what is gained where independent work shares waves."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vkq.cli import options
from vkq.cli.bench_backends import open_vulkan
from vkq.cli.bench_models import random_graph, shape_option, stored_graph
from vkq.cli.tables import print_table
from vkq.cli.terminal import note, print_json
from vkq.cli.tracing import trace_option
from vkq.errors import InputError
from vkq.tools.benchmarks import FOUR_PIPELINES

if TYPE_CHECKING:
    from vkq.tools.benchmarks.comparison import Result

_ROUNDS_TO_SAVE = 7


@click.command(short_help="Time independent work with and without barriers.")
@click.argument("model", required=False)
@shape_option
@click.option(
    "--size",
    "sizes",
    multiple=True,
    type=click.IntRange(1024, 16384),
    help="N, of the N×N layers. Repeatable.  [default: 1024 to 16384]",
)
@click.option(
    "--prompt",
    "-p",
    default=512,
    show_default=True,
    type=click.IntRange(17, 1024),
    help="Tokens of a model's prefill.",
)
@click.option(
    "--chunk",
    default="32",
    show_default=True,
    type=click.Choice(["32", "64", "128"]),
    help="Tokens in a chunk of that prefill.",
)
@click.option("--repeats", "-r", type=click.IntRange(1), help="Rounds to time.  [default: 15]")
@click.option("--quick", is_flag=True, help="Fewer sizes, depths, cases and rounds.")
@click.option("--save", is_flag=True, help="Use a model's fastest schedules from now on.")
@options.plot_option("speed-ups")
@trace_option
@options.precision_options
@options.device_options
@options.json_option
def overlap(
    model: str | None,
    shape: str | None,
    sizes: tuple[int, ...],
    prompt: int,
    chunk: str,
    repeats: int | None,
    quick: bool,
    save: bool,
    plot: Path | None,
    trace: Path | None,
    backend: str,
    device: int | str | None,
    profile: str | None,
    as_json: bool,
    **precision: Any,
) -> None:
    """Time independent work with and without barriers: square layers, or MODEL's steps.

    Overlap is 1 - (time without barriers / time with them). Every schedule is checked first.
    """
    from vkq.tools.plots.saving import check_plot
    from vkq.tools.profile.trace import check_trace, write_trace

    _check(model, shape, sizes, save, precision)
    if plot:
        check_plot(plot)
    if trace:
        check_trace(trace)
    mode, rounds = precision["mode"] or "quaternary", repeats or (3 if quick else 15)
    if save and rounds < _ROUNDS_TO_SAVE:
        raise InputError(
            f"so few rounds would save noise: --save needs -r {_ROUNDS_TO_SAVE} or more"
        )
    with closing(open_vulkan(backend, device, profile)) as opened:
        from vkq.tools.benchmarks.overlap import MAX_CONTEXT, OverlapSuite

        report = (lambda work, results: None) if as_json else _print_results
        suite = OverlapSuite(opened, rounds, quick, trace is not None, report)
        if model:
            headline = suite.model(stored_graph(model, precision), prompt, int(chunk))
        elif shape:
            headline = suite.model(random_graph(shape, precision, MAX_CONTEXT), prompt, int(chunk))
        else:
            headline = suite.layers(mode, sizes)
            size = suite.headline_size(sizes)
            pairs = suite.pairs(size)
            if not as_json:
                _print_pairs(size, pairs)
        if save:
            suite.save()
            saved = ", ".join(f"{name} {value}" for name, value in suite.best_settings.items())
            note(f"Saved for this device: {saved}")
    _warn_of_noise([r for results in suite.results.values() for r in results[1:]], rounds)
    if as_json:
        listed = [{"work": w, **asdict(r)} for w, results in suite.results.items() for r in results]
        facts = {"overlap": headline.overlap, "speed_up": headline.speed_up}
        print_json({"device": opened.device, **facts, "results": listed})
    if plot:
        from vkq.tools.plots.overlap import plot_layers, plot_schedules

        title = f"{model or shape or f'Independent {mode} layers'} on {opened.device}"
        title += f", {rounds} round{'s' * (rounds > 1)}"
        if model or shape:
            plot_schedules(plot, suite.results, title)
        else:
            plot_layers(plot, suite.by_size_and_depth, pairs, size, title)
    if trace:
        write_trace(trace, opened.device, suite.traces)


def _check(
    model: str | None, shape: str | None, sizes: tuple[int, ...], save: bool, given: dict[str, Any]
) -> None:
    from vkq.tools.random_weights import Recipe

    if model and shape:
        raise InputError("give either a MODEL or --shape")
    if model or shape:
        if sizes:
            raise InputError("--size is for square layers: drop it, or the model")
        return
    if save or any(given[name] is not None for name in ("bits", "head_bits", "act_bits")):
        raise InputError("--save, --bits, --head-bits and --act-bits need a MODEL or --shape")
    Recipe.named(given["mode"] or "quaternary")


def _warn_of_noise(results: "list[Result]", rounds: int) -> None:
    from vkq.tools.benchmarks.comparison import MIN_ROUNDS

    if rounds < MIN_ROUNDS:
        note(f"Warning: so few rounds cannot tell a gain from noise: use -r {MIN_ROUNDS} or more")
    elif noisy := sum(result.noisy for result in results):
        note(
            f"Warning: noise swamps {noisy} of the {len(results)} results, marked ?: "
            f"stop whatever else uses this machine, or raise -r from {rounds}"
        )


def _print_results(work: str, results: "list[Result]") -> None:
    rows = [[r.arrangement, f"{r.waves:,}", f"{r.microseconds:,.1f}", *_gain(r)] for r in results]
    print_table([work, "waves", "µs", "overlap", "spread", "speed-up"], rows)
    click.echo()


def _print_pairs(size: int, pairs: "dict[tuple[str, str], Result]") -> None:
    cells = {modes: "{} ({}), {}".format(*_gain(result)) for modes, result in pairs.items()}
    rows = [[first, *(cells[first, other] for other in FOUR_PIPELINES)] for first in FOUR_PIPELINES]
    click.echo(f"pairs, N = {size:,}: overlap (spread), speed-up")
    print_table(["", *FOUR_PIPELINES], rows)
    click.echo()


def _gain(result: "Result") -> list[str]:
    speed_up = f"{result.speed_up:.2f}×{'?' if result.noisy else ' '}"
    return [f"{result.overlap:.1%}", f"{result.spread:.1%}", speed_up]
