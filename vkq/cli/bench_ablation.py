"""`vkq bench ablation`: one change to a kernel at a time."""

from contextlib import closing
from pathlib import Path

import click

from vkq.cli import options
from vkq.cli.bench_backends import open_vulkan
from vkq.cli.tables import print_table
from vkq.cli.terminal import note, print_json
from vkq.tools.benchmarks import FOUR_PIPELINES


@click.command(short_help="Time variants of the kernels.")
@click.option(
    "--size",
    default=4096,
    show_default=True,
    type=click.IntRange(128, 16384),
    help="N, of the N×N matrices.",
)
@options.batch_option(1, 8, 64, 512)
@click.option("--act-bits", default=8, show_default=True, type=click.IntRange(1, 8))
@options.plot_option("times")
@options.device_options
@options.json_option
def ablation(
    size: int,
    batches: tuple[int, ...],
    act_bits: int,
    plot: Path | None,
    backend: str,
    device: int | str | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Time if-cascade against switch, shared memory padded or not, and the four pipelines."""
    from vkq.tools.plots.bars import plot_bars
    from vkq.tools.plots.saving import check_plot

    if plot:
        check_plot(plot)
    with closing(open_vulkan(backend, device, profile)) as opened:
        from vkq.tools.benchmarks.ablation import Ablation

        bench, batches = Ablation(opened, size, act_bits), tuple(sorted(set(batches)))
        studies = {
            "branching": bench.branching(batches),
            "padding": bench.padding(batches),
            "pipelines": bench.pipelines(batches, FOUR_PIPELINES),
        }
    if not studies["branching"]:
        note("Branching was not measured: the portable tier's kernels have no such branch")
    if not studies["padding"]:
        note("Padding was not measured: it needs the matrix tier, and a --batch above 8")
    times = {
        (study, case, variant): seconds * 1e6
        for study, cases in studies.items()
        for case, variants in cases.items()
        for variant, seconds in variants.items()
    }
    if as_json:
        names = "study", "case", "variant", "microseconds"
        results = [dict(zip(names, (*key, time), strict=True)) for key, time in times.items()]
        print_json({"device": opened.device, "results": results})
    for study, cases in studies.items():
        if cases and not as_json:
            rows = [[case, *_cells(list(seconds.values()))] for case, seconds in cases.items()]
            print_table([f"{study}: µs (speed-up)", *next(iter(cases.values()))], rows)
            click.echo()
    if plot:
        bars = {(f"{study}: {case}", variant): t for (study, case, variant), t in times.items()}
        plot_bars(plot, bars, opened.device, "µs for one matmul")


def _cells(seconds: list[float]) -> list[str]:
    first, *others = seconds
    return [f"{first * 1e6:,.1f}", *(f"{one * 1e6:,.1f} ({first / one:.2f}×)" for one in others)]
