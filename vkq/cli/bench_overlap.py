"""`vkq bench overlap`: what is gained where independent work shares waves."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vkq.cli import options
from vkq.cli.bench_matmul import FOUR_PIPELINES, open_vulkan
from vkq.cli.bench_models import random_graph, shape_option, stored_graph
from vkq.cli.tables import print_table
from vkq.cli.terminal import note, print_json
from vkq.cli.tracing import trace_option
from vkq.errors import Error, InputError

if TYPE_CHECKING:
    from vkq.backends.vulkan import VulkanBackend
    from vkq.graph.graph import Graph
    from vkq.tools.benchmarks.comparison import Comparison, Result
    from vkq.tools.benchmarks.overlap_model import Case

_SIZES, _DEPTHS, _HEADLINE_SIZE = (1024, 2048, 4096, 8192, 16384), (2, 4, 8, 16, 32), 4096
_QUICK_SIZES, _QUICK_DEPTHS = (1024,), (2, 8)
_ROUNDS_TO_SAVE = 7


class _Report:
    """Measures each contest, and prints its table as soon as it is known."""

    def __init__(self, rounds: int, as_json: bool, traced: bool) -> None:
        self._rounds, self._as_json, self._traced = rounds, as_json, traced
        self.results: dict[str, list[Result]] = {}
        self.runs: dict[str, Any] = {}

    def measure(self, work: str, comparison: "Comparison", shown: bool = True) -> list["Result"]:
        from vkq.tools.benchmarks.comparison import SERIAL
        from vkq.tools.profile.breakdown import time_waves

        results = self.results[work] = comparison.measure(self._rounds)
        if self._traced and shown:
            for name in dict.fromkeys([SERIAL, _fastest(results).arrangement]):
                waves = comparison.arrangements[name]
                times = time_waves(comparison.space, waves, comparison.reset)
                self.runs[f"{work}: {name}"] = list(zip(waves, times.tolist(), strict=True))
        if shown:
            rows = [
                [r.arrangement, f"{r.waves:,}", f"{r.microseconds:,.1f}", *_gain(r)]
                for r in results
            ]
            self.table([work, "waves", "µs", "overlap", "spread", "speed-up"], rows)
        return results

    def table(self, header: list[str], rows: list[list[str]]) -> None:
        if not self._as_json:
            print_table(header, rows)
            click.echo()


def _gain(result: "Result") -> list[str]:
    return [f"{result.overlap:.1%}", f"{result.spread:.1%}", f"{result.speed_up:.2f}×"]


def _fastest(results: list["Result"]) -> "Result":
    """Of those that share waves."""
    return min(results[1:], key=lambda result: result.microseconds)


@click.command()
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
@click.option("--save", is_flag=True, help="Use a model's fastest arrangements from now on.")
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

    Overlap is 1 - (time without barriers / time with them). Every arrangement is checked first.
    """
    from vkq.tools.plots.bars import check_plot, plot_bars
    from vkq.tools.profile.trace import check_trace, write_trace

    _check(model, shape, sizes, save, precision)
    if plot:
        check_plot(plot)
    if trace:
        check_trace(trace)
    rounds = repeats or (3 if quick else 15)
    if save and rounds < _ROUNDS_TO_SAVE:
        raise InputError(
            f"so few rounds would save noise: --save needs -r {_ROUNDS_TO_SAVE} or more"
        )
    report = _Report(rounds, as_json, trace is not None)
    with closing(open_vulkan(backend, device, profile)) as opened:
        if model or shape:
            graph = (
                stored_graph(model, precision)
                if model
                else random_graph(str(shape), precision, 1024)
            )
            headline = _model(opened, report, graph, prompt, int(chunk), quick, save)
        else:
            sizes = sizes or (_QUICK_SIZES if quick else _SIZES)
            headline = _layers(opened, report, precision["mode"] or "quaternary", sizes, quick)
    if as_json:
        listed = [
            {"work": w, **asdict(r)} for w, results in report.results.items() for r in results
        ]
        facts = {"overlap": headline.overlap, "speed_up": headline.speed_up}
        print_json({"device": opened.device, **facts, "results": listed})
    if plot:
        gains = {
            ("pairs", work) if " + " in work else (work, r.arrangement): r.speed_up
            for work, results in report.results.items()
            for r in results[1:]
        }
        plot_bars(plot, gains, opened.device, "speed-up over the serial order")
    if trace:
        write_trace(trace, opened.device, report.runs)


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


def _layers(
    backend: "VulkanBackend", report: _Report, mode: str, sizes: tuple[int, ...], quick: bool
) -> "Result":
    from vkq.tools.benchmarks.overlap_layers import in_groups, make_layers, pool_size
    from vkq.tools.random_weights import Recipe

    depths = _QUICK_DEPTHS if quick else _DEPTHS
    main = min(sizes, key=lambda size: abs(size - _HEADLINE_SIZE))
    planes = min(one.planes for one in Recipe.named(mode).modes)
    for size in sorted(set(sizes)):
        with backend.workspace() as space:
            count = pool_size(backend, planes, size, max(depths))
            layers = make_layers(backend, space, mode, size, count)
            work = f"{count} {mode} layers, N = {size:,}"
            results = report.measure(work, in_groups(space, layers, depths))
        if size == main:
            headline = results[-1]
    cells = {}
    with backend.workspace() as space:
        count = pool_size(backend, 1, main, 2)
        pools = {name: make_layers(backend, space, name, main, count) for name in FOUR_PIPELINES}
        for first, second in itertools.product(pools, repeat=2):
            pairs = zip(pools[first][::2], pools[second][1::2], strict=True)
            comparison = in_groups(space, [layer for pair in pairs for layer in pair], [2])
            _, paired = report.measure(f"{first} + {second}", comparison, shown=False)
            cells[first, second] = "{} ({}), {}".format(*_gain(paired))
    rows = [[first, *(cells[first, second] for second in pools)] for first in pools]
    report.table([f"pairs, N = {main:,}: overlap (spread), speed-up", *pools], rows)
    return headline


def _model(
    backend: "VulkanBackend",
    report: _Report,
    graph: "Graph",
    prompt: int,
    chunk: int,
    quick: bool,
    save: bool,
) -> "Result":
    from vkq.dispatch.overlap import OverlapConfig
    from vkq.tools.benchmarks.overlap_model import SEQUENCES, ModelBench

    context, whole = min(graph.max_context, 1024), OverlapConfig().chunk
    position = min(prompt // 8, 60)  # within the one page that each of several sequences has
    bench = ModelBench(backend, graph, context)
    most = min(context, bench.runner.max_rows)
    if prompt > most:
        raise InputError(f"a step of this model holds {most} tokens here: keep -p within that")

    def cases() -> Iterator[tuple[str, "Case", bool]]:
        """Each with whether it is what a loaded model runs."""
        yield f"prefill of {prompt} in chunks of {chunk}", bench.prefill(prompt, chunk), False
        for tokens in dict.fromkeys([prompt] if quick else [prompt, most]):
            decides = tokens == most > whole
            yield f"prefill of {tokens} in chunks of {whole}", bench.prefill(tokens, whole), decides
        # A longer attention hides more of a prefetch. The last case has the say.
        for depth in [position] if quick else [position, context // 2]:
            yield f"decode after {depth}", bench.decode(depth), True
        if bench.runner.max_sampled >= SEQUENCES:
            yield f"decode of {SEQUENCES} sequences", bench.sequences(position), True

    winners = {}
    for work, case, decides in cases():
        results = report.measure(work, case.comparison)
        if decides:
            winners[case.setting] = case.winner(results)
    if not quick:
        other = ModelBench(backend, graph, context)
        report.measure("decode of two models", bench.beside(other, position))
    if save:
        _save(backend, winners)
    return _fastest(next(iter(report.results.values())))


def _save(backend: "VulkanBackend", winners: dict[str, Any]) -> None:
    from vkq.backends.spirv.overlap import store_overlap, stored_overlap

    identity = backend.physical.identity
    stored = stored_overlap(identity, backend.capabilities)
    try:
        store_overlap(identity, replace(stored, **winners))
    except OSError as error:
        raise Error(f"cannot save the results: {error}; set VKQ_CACHE") from None
    note(f"Saved for this device: {', '.join(f'{name} {n}' for name, n in winners.items())}")
